"""The classes and images that each training phase of a fold may use."""

from dataclasses import dataclass

import numpy as np

from popseg_datasets.source import IGNORE


@dataclass(frozen=True)
class Fold:
    """A partition into base and novel classes. If `novel` is empty, training is fully supervised."""

    class_count: int
    novel: tuple[int, ...]
    unlearned: tuple[int, ...] = ()
    """The novel classes that the model has no channel for, even after its update."""

    @property
    def base(self) -> tuple[int, ...]:
        """The ids of the base classes, including the background, class 0."""
        return tuple(class_id for class_id in range(self.class_count) if class_id not in self.novel)

    @property
    def learned(self) -> tuple[int, ...]:
        return tuple(class_id for class_id in self.novel if class_id not in self.unlearned)

    @property
    def channels(self) -> tuple[int, ...]:
        """The class of each logit channel: background, base classes, learned novel classes."""
        return self.base + self.learned

    def build_channel_table(self, *, include_novel: bool, include_base: bool = True) -> np.ndarray:
        """Returns a lookup table from class id to logit channel.

        Novel classes map to the background unless `include_novel` is set and they are learned, and base
        classes unless `include_base` is set.
        """
        table = np.full(IGNORE + 1, IGNORE, np.uint8)
        table[list(self.channels)] = np.arange(len(self.channels))
        table[list(self.unlearned if include_novel else self.novel)] = 0
        if not include_base:
            table[list(self.base)] = 0
        return table

    def select_base_images(
        self, areas: np.ndarray, *, filter_novel: bool, needs_base: bool = True
    ) -> np.ndarray:
        """Returns the indices of the images for base training, given `areas` [images, classes].

        `needs_base` requires a base foreground pixel. `filter_novel` excludes images with a novel pixel.
        """
        if not self.novel:
            return np.flatnonzero(areas.any(axis=1))
        is_eligible = (areas[:, self.base[1:]] if needs_base else areas).any(axis=1)
        if filter_novel:
            is_eligible &= ~areas[:, self.novel].any(axis=1)
        return np.flatnonzero(is_eligible)
