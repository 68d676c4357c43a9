"""Prior Guided Feature Enrichment Network (Tian et al., TPAMI 2020)."""

from pydantic import PositiveFloat

from popseg_models.ops.matching_spec import FROZEN_STAGE_SETTINGS, build_matching_spec
from popseg_models.spec import FIT_UPDATE, REIMPLEMENTED_NOTE, Fraction, MethodSpec, Section, Width


class PfeNetOptions(Section):
    hidden: Width | None = None
    dropout: Fraction = 0
    gain: PositiveFloat = 1
    """A factor on the prior that the weights could learn, but not within a short schedule."""


METHODS = {
    "pfenet": MethodSpec(
        "PFENet*",
        build_matching_spec("pfenet", PfeNetOptions, convolution_count=7),
        FIT_UPDATE,
        FROZEN_STAGE_SETTINGS,
        recipes={
            "paper": {
                "views": {"rotation": 10, "blur": True},
                "head": {"hidden": 256, "dropout": 0.5},
                "base": {"epochs": 200, "batch_size": 4, "lr": 0.025, "clip": None},
            },
            "lite": {
                "head": {"hidden": 32, "dropout": 0.5, "gain": 10},
                "base": {"steps": 300, "batch_size": 4, "lr": 0.004, "filter_novel": True},
            },
            "shapes": {"head.hidden": 16},
            "smoke": {"head.hidden": 8},
        },
        note=REIMPLEMENTED_NOTE,
        tables={"1": ()},
    )
}
