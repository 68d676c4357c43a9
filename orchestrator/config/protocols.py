"""The published few-shot evaluation protocols. Their scores are not comparable."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Protocol(NamedTuple):
    note: str
    """The footnote that describes this protocol in a table."""
    background_in_base: bool = True
    total_of_groups: bool = False
    """If True, Total is the mean of Base and Novel instead of the mean over all classes."""
    keeps_images_without_base: bool = False
    supports_from_val: bool = False
    """If True, supports are validation images with one novel class and no other label, and are not scored."""
    scored_at_input_size: bool = False
    max_queries: int | None = None
    incremental: bool = False
    """If True, the novel classes arrive in steps, and a class is ignored in labels until it arrives."""
    defaults: Mapping[str, Any] = {}
    """Settings in a recipe's format, which take precedence over every recipe."""


PROTOCOLS = {
    "pop": Protocol("POP's protocol: Base includes the background."),
    "diam": Protocol(
        "DIaM's protocol: Base leaves out the background, Total is the mean of Base and Novel, and supports "
        "come from the scored images.",
        background_in_base=False,
        total_of_groups=True,
        keeps_images_without_base=True,
        supports_from_val=True,
        scored_at_input_size=True,
        max_queries=10_000,
    ),
    "incremental": Protocol(
        "PIFS's incremental protocol: novel classes arrive in steps, and Base includes the background.",
        incremental=True,
        defaults={
            "base.filter_novel": True,
            "update.min_area": 1,
            "per_dataset": {"coco": {"incremental.classes_per_step": 5}},
        },
    ),
}
