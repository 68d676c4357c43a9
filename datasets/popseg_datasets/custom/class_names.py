"""Comparison of class names."""

import re
import unicodedata

BACKGROUND = "background"
IGNORE_LABEL = "__ignore__"
"""labelme's name for regions that are neither trained on nor scored."""


def normalize_class_name(name: str) -> str:
    """Returns a key that is equal for names that differ only in case, spacing or Unicode form.

    Invisible format characters and a final full stop do not count either.
    """
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()
    text = "".join(character for character in text if unicodedata.category(character) != "Cf").rstrip(".")
    if text == IGNORE_LABEL:
        return text
    # A separator between digits is significant: "type 1 1" is not "type 11".
    words = " ".join(text.replace("_", " ").split())
    return re.sub(r"(?<!\d) | (?!\d)", "", words) or text
