"""Base and Meta learners (Lang et al., CVPR 2022). The `meta` settings train the meta learner."""

from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveFloat

from popseg_models.methods.linear.spec import LINEAR_BASE, PSPNET_PAPER_RECIPE, PSPNET_SETTINGS
from popseg_models.ops.matching_spec import build_matching_spec
from popseg_models.spec import FIT_UPDATE, REIMPLEMENTED_NOTE, Fraction, MethodSpec, Section, Width


class MetaLearnerOptions(Section):
    hidden: Width = Field(256, alias="width")
    dropout: Fraction = 0.5
    gain: PositiveFloat = 1
    """A factor that the weights could learn, but not within a short schedule."""
    deference: NonNegativeFloat = 0
    """Additional weight of the base learner's foreground against a novel class."""


_ADAMW = {"optimizer": "adamw", "lr": 0.003, "weight_decay": 0.01, "decay_power": 0.9}
_RECIPES: dict[str, dict[str, Any]] = {
    "paper": PSPNET_PAPER_RECIPE | {
        "meta": {
            "epochs": 200, "batch_size": 8, "optimizer": "sgd", "lr": 0.05, "weight_decay": 0.0001,
            "decay_power": 0.9, "clip": None, "filter_novel": True, "size": 473, "scale": [0.9, 1.1],
        },
        "per_dataset": {
            "coco": {"base.epochs": 20, "meta": {"epochs": 50, "size": 641, "scale": [0.8, 1.25]}},
        },
        "per_protocol": {"diam": {"meta.size": 417}},
    },
    "lite": {
        "meta": _ADAMW | {
            "steps": 300, "batch_size": 2, "views": 2, "filter_novel": True, "width": 32, "gain": 20,
            "deference": 0.25,
        },
    },
    "shapes": {
        "meta": _ADAMW | {
            "steps": 200, "batch_size": 4, "lr": 0.01, "episode_area": 256, "width": 16, "dropout": 0,
        },
    },
    "smoke": {"meta": _ADAMW | {"steps": 4, "batch_size": 2, "width": 8}},
}  # fmt: skip

METHODS = {
    "bam": MethodSpec(
        "BAM*",
        build_matching_spec(
            "bam", MetaLearnerOptions, convolution_count=7, section="meta", parent=LINEAR_BASE
        ),
        FIT_UPDATE,
        PSPNET_SETTINGS,
        _RECIPES,
        note=REIMPLEMENTED_NOTE,
        tables={"1": ()},
    )
}
