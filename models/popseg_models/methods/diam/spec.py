"""Distilled Information Maximization (Hajimiri et al., CVPR 2023)."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from popseg_models.methods.linear.spec import LINEAR_BASE, PSPNET_PAPER_RECIPE, PSPNET_SETTINGS
from popseg_models.spec import COMPARISON_TABLES, CostInputs, MethodSpec, Section, UpdateCost, UpdateSpec

_FLOPS_PER_LOGIT = 600  # Softmax is bound by memory, which this expresses as operations.


class DiamOptions(Section):
    steps: NonNegativeInt = 100
    lr: PositiveFloat = 0.00125
    distillation: NonNegativeFloat = 100.0
    length: PositiveFloat = 1.0


def _estimate_cost(sizes: CostInputs, options: Mapping[str, Any]) -> UpdateCost:
    flops_per_image = 2 * sizes.head_flops + sizes.cell_count * sizes.class_count * _FLOPS_PER_LOGIT
    return UpdateCost(flops_per_query=options["steps"] * (1 + sizes.support_count) * flops_per_image)


METHODS = {
    "diam": MethodSpec(
        "DIaM",
        LINEAR_BASE,
        UpdateSpec(
            "fit",
            "popseg_models.methods.diam.head:adapt",
            "diam",
            DiamOptions,
            "diam",
            estimate_cost=_estimate_cost,
        ),
        PSPNET_SETTINGS,
        recipes={
            "paper": PSPNET_PAPER_RECIPE,
            # The authors' values suit PSPNet's features, whose norm is much smaller.
            "lite": {"diam": {"steps": 20, "lr": 0.0001, "length": 0.22}},
            "smoke": {"diam.steps": 2},
        },
        lambda_setting="diam.distillation",
        tables=COMPARISON_TABLES,
    )
}
