"""The update of `popseg adapt`: POP's, with a replay set in place of the training set."""

from pydantic import NonNegativeInt

from popseg_models.methods.pop.spec import POP_BASE
from popseg_models.spec import DEFAULT_REPLAY_IMAGES, MethodSpec, Section, UpdateSpec


class ReplayOptions(Section):
    images: NonNegativeInt = DEFAULT_REPLAY_IMAGES
    """For each base class, as `popseg train --replay`."""


_DEFAULTS = {
    "update": {
        "steps": 500, "batch_size": 2, "optimizer": "adamw", "lr": 0.01, "weight_decay": 0.0001,
        "decay_power": 0.9, "label_stride": 7, "orthogonality": 1,
    }
}  # fmt: skip

METHODS = {
    "pop-adapt": MethodSpec(
        "POP-Adapt",
        POP_BASE,
        UpdateSpec(
            "gradient",
            name="replay",
            options=ReplayOptions,
            section="replay",
            initialize_from_replay="popseg_models.methods.pop_adapt.initialization:initialize_prototypes",
            incremental=True,
        ),
        {"update.scope": "head"},
        recipes=dict.fromkeys(("paper", "lite", "shapes"), _DEFAULTS),
        lambda_setting="update.orthogonality",
        note="POP-Adapt is the update of `popseg adapt`, and is in neither paper.",
    )
}
