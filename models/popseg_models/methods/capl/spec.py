"""Context-Aware Prototype Learning (Tian et al., CVPR 2022)."""

from pydantic import NonNegativeFloat

from popseg_models.spec import (
    COMPARISON_TABLES,
    FILTERED_NOTE,
    FIT_UPDATE,
    BaseSpec,
    Fraction,
    MethodSpec,
    Section,
)


class CaplOptions(Section):
    dropout: Fraction = 0
    auxiliary: NonNegativeFloat = 0


METHODS = {
    "capl": MethodSpec(
        "CAPL†",
        BaseSpec(
            "popseg_models.methods.capl.head:build", "capl", CaplOptions, objective_settings=frozenset()
        ),
        FIT_UPDATE,
        {"encoder.rectified": True, "encoder.stages": True, "base.filter_novel": True},
        recipes={
            "paper": {
                "views": {"scale": [0.5, 2], "rotation": 10, "blur": True},
                "head": {"dropout": 0.1, "auxiliary": 0.4},
                "base": {"batch_size": 6, "lr": 0.1, "backbone_lr": 0.01, "clip": None},
                "per_dataset": {"coco": {"base.batch_size": 12}},
            }
        },
        note=FILTERED_NOTE,
        tables=COMPARISON_TABLES,
    )
}
