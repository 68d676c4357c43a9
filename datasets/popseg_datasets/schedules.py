"""The views in each training batch, as pure functions of the step, so that training can resume anywhere."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from popseg_datasets.transforms import FIRST_UNCACHED_VIEW, ViewId

type ViewKey = tuple[int, int, int]
"""An image index, a view index, and the view's role in its batch."""

_STEPS_PER_CHUNK = 10_000


class BatchSchedule:
    """Splits a sequence of epochs into batches.

    `draw_epoch` returns [items, roles, 2]: an image index and a view index for each role of each item.
    Episodes have a third column, the logit channel of their class. The views of a batch are ordered by role.
    """

    def __init__(self, draw_epoch: Callable[[int], np.ndarray], batch_size: int) -> None:
        self._draw_epoch = lru_cache(maxsize=4)(draw_epoch)
        self._items_per_epoch, self.role_count, _ = self._draw_epoch(0).shape
        self._items_per_batch = batch_size // self.role_count

    def count_steps(self, epoch_count: int) -> int:
        return math.ceil(epoch_count * self._items_per_epoch / self._items_per_batch)

    def get_batches(self, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """Returns view keys [steps, batch, 3], and the classes [steps, episodes] of any episodes."""
        start, stop = steps.start * self._items_per_batch, steps.stop * self._items_per_batch
        first_epoch, offset = divmod(start, self._items_per_epoch)
        epochs = [
            self._draw_epoch(epoch) for epoch in range(first_epoch, math.ceil(stop / self._items_per_epoch))
        ]
        items = (np.concatenate(epochs) if len(epochs) > 1 else epochs[0])[offset : offset + stop - start]
        items = items.reshape(len(steps), self._items_per_batch, self.role_count, -1).swapaxes(1, 2)
        roles = np.broadcast_to(np.arange(self.role_count)[:, None, None], (*items.shape[:3], 1))
        keys = np.concatenate([items[..., :2], roles], axis=3).reshape(len(steps), -1, 3)
        return keys, items[:, 0, :, 2:].reshape(len(steps), -1)

    def get_batch(self, step: int) -> list[ViewId]:
        return [ViewId(*key[:2]) for key in self.get_batches(range(step, step + 1))[0][0].tolist()]

    def count_uses(self, steps: range) -> Counter[ViewKey]:
        """Returns the number of times that `steps` read each view, in order of first use."""
        counts = Counter[ViewKey]()
        for start in range(0, len(steps), _STEPS_PER_CHUNK):
            keys, _ = self.get_batches(steps[start : start + _STEPS_PER_CHUNK])
            counts.update(zip(*keys.reshape(-1, 3).T.tolist(), strict=True))
        return counts


def list_cacheable_views(keys: Iterable[ViewKey]) -> set[ViewId]:
    """Returns the views of `keys` that can be reused, and so belong in the feature cache."""
    return {ViewId(image, view_index) for image, view_index, _ in keys if view_index < FIRST_UNCACHED_VIEW}


def build_base_schedule(images: np.ndarray, batch_size: int, views: int | None, seed: int) -> BatchSchedule:
    """Returns a schedule in which each epoch is a new permutation of `images`."""

    def draw_epoch(epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, epoch])
        return _assign_view_indices(rng.permutation(images), views, rng)[:, None]

    return BatchSchedule(draw_epoch, batch_size)


def build_episode_schedule(
    pools: Mapping[int, np.ndarray], shot_count: int, episode_count: int, view_count: int | None, seed: int
) -> BatchSchedule:
    """Returns a schedule in which each image of `pools` is a query once per epoch.

    An episode uses one class of its query, and `shot_count` other images of that class as supports.
    """
    pairs = np.array([(image, channel) for channel, pool in pools.items() for image in pool])

    def draw_epoch(epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, epoch])
        shuffled_pairs = rng.permutation(pairs)
        queries = rng.permutation(shuffled_pairs[np.unique(shuffled_pairs[:, 0], return_index=True)[1]])
        images = np.empty((len(queries), 1 + shot_count), np.int64)
        for row, (query, channel) in enumerate(queries):
            candidates = rng.choice(pools[channel], min(shot_count + 1, len(pools[channel])), replace=False)
            images[row] = (
                query,
                *np.resize(
                    candidates[candidates != query] if len(candidates) > 1 else candidates, shot_count
                ),
            )
        channels = queries[:, 1].repeat(1 + shot_count)
        return np.c_[_assign_view_indices(images.ravel(), view_count, rng), channels].reshape(
            *images.shape, 3
        )

    return BatchSchedule(draw_epoch, episode_count * (1 + shot_count))


def build_update_schedule(
    supports: Sequence[int],
    base_pools: Sequence[np.ndarray],
    *,
    shot: int,
    batch_size: int,
    resample: bool,
    distinct: bool,
    support_views: int | None,
    base_views: int | None,
    seed: int,
) -> BatchSchedule:
    """Returns a schedule whose epochs pair `shot` images of each base class with random `supports`.

    A batch contains its supports, followed by its base images.
    """

    def draw_base_images(draw_index: int) -> np.ndarray:
        rng = np.random.default_rng([seed, 0, draw_index])
        if not distinct:
            return np.concatenate([rng.choice(pool, shot) for pool in base_pools])
        selected: list[int] = []
        used_images = set(supports)
        for pool in base_pools:
            order = rng.permutation(pool).tolist()
            unused_first = sorted(order, key=used_images.__contains__)
            images = np.resize(unused_first, shot).tolist()
            selected += images
            used_images.update(images)
        return np.array(selected)

    first_draw = draw_base_images(0)

    def draw_epoch(epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, 1, epoch])
        base_images = rng.permutation(draw_base_images(epoch) if resample else first_draw)
        paired_supports = rng.choice(np.array(supports), len(base_images))
        return np.stack(
            [
                _assign_view_indices(paired_supports, support_views, rng),
                _assign_view_indices(base_images, base_views, rng),
            ],
            1,
        )

    return BatchSchedule(draw_epoch, batch_size)


def _assign_view_indices(images: np.ndarray, view_count: int | None, rng: np.random.Generator) -> np.ndarray:
    """Returns [N, 2]: each of `images` with a view index below `view_count`, or else a single-use index."""
    # Scaled from floats, so that the number of views has no effect on later draws.
    fractions = rng.random(len(images))
    view_indices = (fractions * view_count if view_count else FIRST_UNCACHED_VIEW + fractions * 2**52).astype(
        np.int64
    )
    return np.stack([images, view_indices], axis=1)
