"""Prototype Alignment Network (Wang et al., ICCV 2019)."""

from popseg_models.spec import FIT_UPDATE, REIMPLEMENTED_NOTE, BaseSpec, MethodSpec

METHODS = {
    "panet": MethodSpec(
        "PANet*",
        BaseSpec(
            "popseg_models.methods.panet.head:build", "panet", objective_settings=frozenset(), episodic=True
        ),
        FIT_UPDATE,
        recipes={
            "paper": {
                "encoder.decoder": "none",
                "views": {"size": 417, "fit": "stretch", "scale": [1, 1]},
                "base": {
                    "steps": 30000, "batch_size": 1, "lr": 0.001, "weight_decay": 0.0005, "decay_power": 0,
                    "decay_every": 10000, "clip": None,
                },
            },
            "lite": {"base": {"steps": 300, "batch_size": 4}},
        },
        note=REIMPLEMENTED_NOTE,
        tables={"1": ()},
    )
}  # fmt: skip
