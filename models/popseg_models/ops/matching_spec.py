"""The parts of a spec that the heads built on `matching.py` share."""

from collections.abc import Mapping
from typing import Any

from popseg_models.spec import BaseSpec, CostInputs, HeadCost, Section

FROZEN_STAGE_SETTINGS = {"encoder.frozen": True, "encoder.decoder": "none", "encoder.stages": True}


def build_matching_spec(name: str, options: type[Section], convolution_count: int, **fields: Any) -> BaseSpec:
    """`convolution_count` counts the 3x3 convolutions in one class's pass over a query."""

    def estimate_cost(sizes: CostInputs, values: Mapping[str, Any]) -> HeadCost:
        hidden = values["hidden"] or sizes.width
        return HeadCost(flops_per_class=convolution_count * 18 * hidden**2 * sizes.cell_count)

    return BaseSpec(
        f"popseg_models.methods.{name}.head:build",
        name,
        options,
        objective_settings=frozenset(),
        episodic=True,
        concatenates_stages=True,
        estimate_cost=estimate_cost,
        **fields,
    )
