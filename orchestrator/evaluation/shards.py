"""Splits evaluation into resumable shards: some heads of one base model, on a range of validation images."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.planning.jobs import BaseJob, ScoreJob, compute_digest
from orchestrator.storage.files import Location, open_arrays, write_arrays
from orchestrator.storage.run_directory import RunDirectory
from popseg_datasets.folds import Fold

_MIN_IMAGES, _MAX_IMAGES = 48, 1000
_MAX_HEADS = 128
_SUMMED_ARRAYS = ("confusion", "one_way", "seconds")


@dataclass(frozen=True)
class Shard:
    jobs: Sequence[ScoreJob]
    images: range

    @property
    def base(self) -> BaseJob:
        return self.jobs[0].base

    @property
    def fold(self) -> Fold:
        """The fold of the head with the most classes. Each other head has a prefix of its channels."""
        folds = [job.update.fold for job in self.jobs if job.update]
        return min(folds, key=lambda fold: len(fold.unlearned), default=self.base.fold)

    @property
    def key(self) -> str:
        return compute_digest([[job.key for job in self.jobs], self.images.start, self.images.stop])

    def get_file(self, run_directory: RunDirectory) -> Location:
        """Returns the location of the shard's result, which holds arrays named `score key/name`."""
        return run_directory.path / "shards" / f"{self.key}.npz"


def plan_passes(jobs: Sequence[ScoreJob], val_image_count: int, slots: int) -> list[list[Shard]]:
    """Returns the shards of each pass over the validation set, sized for `slots` concurrent workers.

    A pass scores up to `_MAX_HEADS` heads of one base model, which bounds its memory.
    """
    jobs_by_base: dict[str, list[ScoreJob]] = defaultdict(list)
    for job in jobs:
        jobs_by_base[job.base.key].append(job)
    groups: list[list[ScoreJob]] = []
    for base_jobs in jobs_by_base.values():
        head_count = math.inf
        for job in base_jobs:
            job_head_count = _estimate_head_count(job)
            if head_count + job_head_count > _MAX_HEADS:
                groups.append([])
                head_count = 0
            groups[-1].append(job)
            head_count += job_head_count
    # Every pass is spread over the workers, as one pass may cost as much as all the others.
    shard_length = min(max(math.ceil(val_image_count / slots), _MIN_IMAGES), _MAX_IMAGES)
    image_ranges = [
        range(start, min(start + shard_length, val_image_count))
        for start in range(0, val_image_count, shard_length)
    ]
    return [[Shard(group, image_range) for image_range in image_ranges] for group in groups]


def _estimate_head_count(job: ScoreJob) -> int:
    """Returns the memory cost of `job` in heads. A trained decoder or stored supports count as several."""
    if job.update is None:
        return 1
    if job.update.training is None:
        return 1 + job.update.shot * len(job.base.novel) // 8
    return (1 + job.update.snapshots) * (4 if job.update.scope == "decoder" else 1)


def _restrict_to_scored_classes(confusion: np.ndarray, job: ScoreJob) -> None:
    """Modifies `confusion` [heads, true class, predicted class] in place."""
    unlabelled = list(job.unlabelled_classes)
    confusion[:, list(job.ignored_classes)] = 0
    confusion[:, :, 0] += confusion[:, :, unlabelled].sum(2)
    confusion[:, :, unlabelled] = 0


def merge_shards(shards: Sequence[Shard], run_directory: RunDirectory) -> None:
    """Merges the written `shards` of one pass, and finishes each score job that succeeded in all of them."""
    shard_counts = Counter[str]()
    merged: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for shard in shards:
        with open_arrays(shard.get_file(run_directory)) as stored:
            for path, values in stored.items():
                key, name = path.split("/")
                shard_counts[key] += name == "confusion"
                merged[key][name] = values + merged[key].get(name, 0) if name in _SUMMED_ARRAYS else values
    base_manifest = run_directory.read_manifest(shards[0].base)
    for job in shards[0].jobs:
        if shard_counts[job.key] < len(shards):
            continue
        model_manifest = run_directory.read_manifest(job.update) if job.update else base_manifest
        arrays = merged[job.key]
        seconds = arrays.pop("seconds", 0)
        _restrict_to_scored_classes(arrays["confusion"], job)
        write_arrays(run_directory.get_job_file(job, "scores.npz"), arrays)
        run_directory.mark_finished(
            job,
            support_ids=model_manifest.get("support_ids", []),
            scarce_classes=model_manifest.get("scarce_classes", {}),
            seconds=model_manifest["seconds"],
            base_seconds=base_manifest["seconds"],
            evaluation_seconds=float(seconds),
        )
    for shard in shards:
        shard.get_file(run_directory).unlink(missing_ok=True)
