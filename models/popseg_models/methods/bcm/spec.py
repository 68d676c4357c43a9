"""Base-Class Mining (Sakai et al., NeurIPS 2024)."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from popseg_models.methods.linear.spec import LINEAR_BASE, PSPNET_PAPER_RECIPE, PSPNET_SETTINGS
from popseg_models.spec import COMPARISON_TABLES, MethodSpec, Section, UpdateSpec


class BcmOptions(Section):
    power: PositiveFloat = 0.5
    strengths: Annotated[int, Field(gt=0, le=100)] = 10


METHODS = {
    "bcm": MethodSpec(
        "BCM",
        LINEAR_BASE,
        UpdateSpec("fit", "popseg_models.methods.bcm.head:adapt", "bcm", BcmOptions, "bcm"),
        PSPNET_SETTINGS,
        recipes={"paper": PSPNET_PAPER_RECIPE, "smoke": {"bcm.strengths": 1}},
        tables=COMPARISON_TABLES,
    )
}
