"""Selects the candidate images of each class and samples support images from them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class EligibilityRule:
    shot: int
    min_area: int
    benchmark: bool
    """If True, the published `min_area` rule applies whenever it yields `shot` images."""

    def select_pool(self, areas: np.ndarray) -> np.ndarray:
        """Returns the indices of a class's candidate images, given its pixel count `areas` in each image.

        If too few images reach `min_area`, returns those with the largest areas, so that seeds still differ.
        """
        eligible = np.flatnonzero(areas >= self.min_area)
        target_size = max(3 * self.shot, 10)
        if len(eligible) >= (self.shot if self.benchmark else target_size):
            return eligible
        largest = np.argsort(-areas, kind="stable")[:target_size]
        return np.sort(largest[areas[largest] > 0])

    def classify_scarcity(self, areas: np.ndarray) -> str | None:
        """Returns how the class's pool deviates from the published rule, or None if it does not."""
        pool = self.select_pool(areas)
        if not len(pool):
            return "skipped"
        if len(pool) < self.shot:
            return "repeated"
        return "small" if areas[pool].min() < self.min_area else None


def shuffle_pool(pool: np.ndarray, image_count: int, *seed: int) -> np.ndarray:
    """Returns a permutation of `pool` in which the order of two images is independent of the others."""
    priority = np.random.default_rng(seed).random(image_count)
    return pool[np.argsort(priority[pool])]


def draw_supports(
    pools: Mapping[int, np.ndarray], image_count: int, shot: int, seed: int
) -> dict[int, list[int]]:
    """Returns `shot` image indices for each class, without repetition until its pool is exhausted.

    Classes are sampled round-robin, so with equal `pools` the supports for a smaller `shot` are a prefix of
    those for a larger one, and share their cached views.
    """
    orders = {
        class_id: shuffle_pool(pool, image_count, seed, class_id).tolist() for class_id, pool in pools.items()
    }
    supports: dict[int, list[int]] = {class_id: [] for class_id in pools}
    used_indices: set[int] = set()
    for _ in range(shot):
        for class_id, order in orders.items():
            image_index = next((index for index in order if index not in used_indices), None)
            if image_index is None:
                image_index = min(order, key=supports[class_id].count)
            supports[class_id].append(image_index)
            used_indices.add(image_index)
    return supports
