"""The tensor names in the checkpoints of POP's release."""

import re

from popseg_models.encoders.backbones import convert_to_timm_name

NOVEL_PROTOTYPES = "head.phases.1.prototypes"
_NAME_PATTERNS = [
    (r"base_emb", "head.phases.0.prototypes"),
    (r"novel_emb", NOVEL_PROTOTYPES),
    (r"classifier\.", "head.phases.0.classifier."),
    (r"classifier_n\.", "head.phases.1.classifier."),
    (r"(head.*classifier)\.0\.", r"\1.first."),
    (r"(head.*classifier)\.2\.", r"\1.second."),
    (r"(head.*classifier)\.4\.", r"\1.last."),
    (r"decoder\.stages\.(\d)\.1\.", r"decoder.bins.\1.0."),
    (r"decoder\.stages\.(\d)\.2\.", r"decoder.bins.\1.1."),
    (r"decoder\.bottleneck\.0\.", "decoder.fuse."),
    (r"decoder\.bottleneck\.1\.", "decoder.norm."),
    (r"decoder\.bottleneck\.3\.", "decoder.projection."),
]


def convert_tensor_name(name: str) -> str:
    name = name.removeprefix("module.")
    if name.startswith("backbone."):
        return "backbone.network." + convert_to_timm_name(name.removeprefix("backbone."))
    for pattern, replacement in _NAME_PATTERNS:
        name = re.sub(f"^{pattern}", replacement, name)
    return name
