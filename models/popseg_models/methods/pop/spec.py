"""Projection onto Orthogonal Prototypes (Liu et al., CVPR 2023), and its ablations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from popseg_models.spec import (
    COMPARISON_TABLES,
    FILTERED_NOTE,
    GRADIENT_UPDATE,
    BaseSpec,
    CostInputs,
    HeadCost,
    MethodSpec,
    Section,
    Width,
)


class PopOptions(Section):
    hidden: Width | None = None
    residual: bool = True
    fixed: bool = False


def _estimate_cost(sizes: CostInputs, options: Mapping[str, Any]) -> HeadCost:
    hidden = options["hidden"] or sizes.width
    return HeadCost(parameter_count=hidden * (sizes.width + hidden))


POP_BASE = BaseSpec(
    "popseg_models.methods.pop.head:build",
    "pop",
    PopOptions,
    data_parallel=True,
    has_orthogonal_rows=lambda options: True,
    estimate_cost=_estimate_cost,
)

_NO_ORTHOGONALITY = {"base.orthogonality": 0, "update.orthogonality": 0}
_NO_RESIDUAL = {"head.residual": False}
_NO_ENRICHMENT = {"update.relabel": False, "update.resample": False}


def _build_variant(label: str, settings: Mapping[str, Any], **fields: Any) -> MethodSpec:
    overrides = {"update.scope": "head", **settings}
    spec = MethodSpec(label, POP_BASE, GRADIENT_UPDATE, overrides, lambda_setting="update.orthogonality")
    return replace(spec, **fields)


METHODS = {
    "pop": _build_variant("POP", {}, tables={**COMPARISON_TABLES, "4": (True, True)}, priority=0),
    "pop-filtered": _build_variant(
        "POP†", {"base.filter_novel": True}, note=FILTERED_NOTE, tables=COMPARISON_TABLES
    ),
    "pop-pro": _build_variant(
        "PRO",
        _NO_ORTHOGONALITY | _NO_RESIDUAL | _NO_ENRICHMENT,
        lambda_setting=None,
        tables={"3": (True, False, False)},
        priority=2,
    ),
    "pop-pro-ort": _build_variant(
        "PRO+ORT", _NO_RESIDUAL | _NO_ENRICHMENT, tables={"3": (True, True, False)}
    ),
    "pop-pro-ort-res": _build_variant(
        "PRO+ORT+RES", _NO_ENRICHMENT, tables={"3": (True, True, True), "4": (False, False)}
    ),
    "pop-rl": _build_variant(
        "POP, RL only", _NO_ENRICHMENT | {"update.relabel": True}, tables={"4": (True, False)}
    ),
    "pop-rs": _build_variant(
        "POP, RS only", _NO_ENRICHMENT | {"update.resample": True}, tables={"4": (False, True)}
    ),
    "pop-rt": _build_variant("POP+RT", {}, lambda_setting="contrast.weight", contrast=True),
    "pop-fixed": _build_variant("POP, fixed", {"head.fixed": True} | _NO_ORTHOGONALITY, lambda_setting=None),
}
