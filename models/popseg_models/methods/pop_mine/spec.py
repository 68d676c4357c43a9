"""POP-Mine, which docs/pop-mine.md describes with its `mine` settings."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat

from popseg_models.methods.pop.spec import POP_BASE
from popseg_models.spec import COMPARISON_TABLES, CostInputs, MethodSpec, Section, UpdateCost, UpdateSpec

_IterationCount = Annotated[int, Field(ge=0, le=100)]


class MineOptions(Section):
    images: Annotated[int, Field(gt=0, le=20_000)] = 1500
    temperature: PositiveFloat = 0.1
    context: NonNegativeFloat = 0.35
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.4
    refits: _IterationCount = 3
    confidence: float = 0.5
    prior: PositiveFloat = 0.05
    decay: PositiveFloat = 4e-5
    margin: float = 1.0
    diffusion: _IterationCount = 4
    sharpening: _IterationCount = 4


def _estimate_cost(sizes: CostInputs, options: Mapping[str, Any]) -> UpdateCost:
    return UpdateCost(options["images"], options["sharpening"] * sizes.loss_flops)


METHODS = {
    "pop-mine": MethodSpec(
        "POP-Mine",
        POP_BASE,
        UpdateSpec(
            "fit",
            "popseg_models.methods.pop_mine.head:adapt",
            "mine",
            MineOptions,
            "mine",
            estimate_cost=_estimate_cost,
        ),
        recipes={"shapes": {"mine.sharpening": 0}},  # Its feature map is as fine as the sharpening lattice.
        note="POP-Mine is popseg's own method, and is in neither paper.",
        tables=COMPARISON_TABLES,
    )
}
