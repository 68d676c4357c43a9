"""A linear classifier: the fully supervised methods of Chen et al., and the base model of other methods."""

from typing import Any

from pydantic import PositiveFloat

from popseg_models.spec import BaseSpec, Fraction, MethodSpec, Section


class LinearOptions(Section):
    fixed: bool = False
    length: PositiveFloat = 2.0
    dropout: Fraction = 0


LINEAR_BASE = BaseSpec(
    "popseg_models.methods.linear.head:build",
    "linear",
    LinearOptions,
    objective_settings=frozenset(),
    data_parallel=True,
    has_orthogonal_rows=lambda options: options.fixed,
)

PSPNET_SETTINGS = {"head.fixed": False, "encoder.rectified": True}
"""With `PSPNET_PAPER_RECIPE`, the plain PSPNet that several published methods start from."""
PSPNET_PAPER_RECIPE: dict[str, Any] = {
    "views": {"scale": [0.5, 2], "rotation": 10, "blur": True, "size": 417},
    "head.dropout": 0.1,
    "base": {"epochs": 100, "batch_size": 12, "lr": 0.0025, "backbone_lr": 0.00025, "clip": None},
    "per_dataset": {"coco": {"base.epochs": 20}},
}


def _build_variant(label: str, *, fixed: bool, contrast: bool, priority: int = 3) -> MethodSpec:
    return MethodSpec(
        label,
        LINEAR_BASE,
        None,
        {"head.fixed": fixed},
        lambda_setting="contrast.weight" if contrast else None,
        contrast=contrast,
        tables={"fixed-1": (fixed, contrast)},
        priority=priority,
    )


METHODS = {
    "linear": _build_variant("Linear", fixed=False, contrast=False, priority=0),
    "op": _build_variant("OP", fixed=True, contrast=False),
    "rt": _build_variant("RT", fixed=False, contrast=True),
    "op-rt": _build_variant("OP+RT", fixed=True, contrast=True, priority=1),
}
