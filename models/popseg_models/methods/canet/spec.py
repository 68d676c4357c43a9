"""Class-Agnostic Segmentation Network (Zhang et al., CVPR 2019)."""

from popseg_models.ops.matching_spec import FROZEN_STAGE_SETTINGS, build_matching_spec
from popseg_models.spec import FIT_UPDATE, REIMPLEMENTED_NOTE, Fraction, MethodSpec, Section, Width


class CaNetOptions(Section):
    hidden: Width | None = None
    dropout: Fraction = 0


METHODS = {
    "canet": MethodSpec(
        "CANet*",
        build_matching_spec("canet", CaNetOptions, convolution_count=50),
        FIT_UPDATE,
        FROZEN_STAGE_SETTINGS,
        recipes={
            "paper": {
                "views": {"size": 321, "fit": "stretch", "scale": [1, 1.5]},
                "head": {"hidden": 256, "dropout": 0.5},
                "base": {
                    "epochs": 200, "batch_size": 4, "lr": 0.0025, "weight_decay": 0.0005, "decay_power": 0,
                    "clip": None,
                },
            },
            "lite": {
                "head": {"hidden": 32, "dropout": 0.3},
                "base": {"steps": 300, "batch_size": 4, "filter_novel": True},
            },
            "shapes": {"head.hidden": 16},
            "smoke": {"head.hidden": 8},
        },
        note=REIMPLEMENTED_NOTE,
        tables={"1": ()},
    )
}  # fmt: skip
