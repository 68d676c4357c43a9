"""Fine-tuning of a linear classifier and the decoder, with or without a triplet loss."""

from dataclasses import replace

from popseg_models.methods.linear.spec import LINEAR_BASE
from popseg_models.spec import COMPARISON_TABLES, GRADIENT_UPDATE, REIMPLEMENTED_NOTE, MethodSpec

_DECODER_SCOPE = {"update.scope": "decoder"}
_FINE_TUNING = MethodSpec(
    "FT*",
    LINEAR_BASE,
    GRADIENT_UPDATE,
    {"head.fixed": False, "update.resample": False},
    recipes={
        "paper": _DECODER_SCOPE,
        "lite": {**_DECODER_SCOPE, "update.lr": 0.0001},
        "shapes": _DECODER_SCOPE,
        "smoke": _DECODER_SCOPE,
    },
    note=REIMPLEMENTED_NOTE,
    tables=COMPARISON_TABLES,
)

METHODS = {
    "ft": replace(_FINE_TUNING, tables={**COMPARISON_TABLES, "3": (False, False, False)}, priority=1),
    "ft-triplet": replace(_FINE_TUNING, label="FT-Triplet*", lambda_setting="triplet.weight", triplet=True),
}
