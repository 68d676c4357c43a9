"""Selects each job's training images, their order and the step count."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from orchestrator.config.protocols import PROTOCOLS
from orchestrator.config.settings import TrainingSettings
from orchestrator.errors import InputError
from orchestrator.planning.class_order import list_class_orders
from orchestrator.planning.jobs import BaseJob, UpdateJob
from orchestrator.planning.plan import Plan
from popseg_datasets import samplers
from popseg_datasets.index import DatasetIndex, Split
from popseg_datasets.schedules import (
    BatchSchedule,
    build_base_schedule,
    build_episode_schedule,
    build_update_schedule,
)
from popseg_datasets.source import IGNORE, DatasetSpec
from popseg_datasets.transforms import EVALUATION_VIEW, ViewId

SCARCITY_DESCRIPTIONS = {
    "small": "too few large examples, so the largest ones are used",
    "repeated": "fewer images than shots, so some are repeated",
    "skipped": "no image in base training, so novel updates leave them out",
}


@dataclass(frozen=True)
class TrainingSchedule:
    schedule: BatchSchedule
    steps: int


def _build_training_schedule(schedule: BatchSchedule, training: TrainingSettings) -> TrainingSchedule:
    return TrainingSchedule(schedule, training.steps or schedule.count_steps(training.epochs or 0))


def select_base_images(job: BaseJob, train: Split) -> np.ndarray:
    needs_base = bool(job.episode_shots) or not PROTOCOLS[job.protocol].keeps_images_without_base
    return job.fold.select_base_images(
        train.areas, filter_novel=job.training.filter_novel, needs_base=needs_base
    )


def list_base_views(job: BaseJob, train: Split) -> list[ViewId]:
    """Returns one view of each base training image, preferring a view that training has already cached."""
    view_number = 0 if job.encoder.frozen and job.training.views else EVALUATION_VIEW
    return [ViewId(image, view_number) for image in select_base_images(job, train)]


def draw_base_schedule(job: BaseJob, train: Split) -> TrainingSchedule:
    training, images = job.training, select_base_images(job, train)
    if not job.episode_shots:
        return _build_training_schedule(
            build_base_schedule(images, training.batch_size, training.views, training.seed), training
        )
    rule = samplers.EligibilityRule(job.episode_shots, training.episode_area, benchmark=False)
    pools = {
        channel: images[rule.select_pool(train.areas[images, c])]
        for channel, c in enumerate(job.fold.base)
        if c
    }
    schedule = build_episode_schedule(
        pools, job.episode_shots, training.batch_size, training.views, training.seed
    )
    return _build_training_schedule(schedule, training)


def draw_supports(job: UpdateJob, index: DatasetIndex) -> list[list[int]]:
    """Returns each new class's support indices in `index.update_split`, identical for all methods."""
    split = index.update_split
    if job.supports.listed:
        images, order = (
            [split.index_by_name[name] for name in job.supports.listed],
            _infer_class_order(job, split),
        )
        start_indices = [order.index(class_id) * job.shot for class_id in job.new_classes]
        return [images[start : start + job.shot] for start in start_indices]
    areas = _compute_usable_areas(job.base, index)
    pools = {c: _build_eligibility_rule(job).select_pool(areas[:, c]) for c in job.trial_classes}
    supports = samplers.draw_supports(pools, len(split), job.shot, job.seed)
    return [supports[class_id] for class_id in job.new_classes]


def list_support_images(jobs: Iterable[UpdateJob], index: DatasetIndex) -> list[int]:
    """Returns the supports of `jobs`, class after class."""
    return [image for job in jobs for images in draw_supports(job, index) for image in images]


def _infer_class_order(job: UpdateJob, split: Split) -> tuple[int, ...]:
    """Returns the order of the novel classes in which the most listed supports show their class."""
    images = [split.index_by_name.get(name) for name in job.supports.listed or ()]

    def count_matches(order: tuple[int, ...]) -> int:
        return sum(
            image is not None and bool(split.areas[image, order[support_index // job.shot]])
            for support_index, image in enumerate(images)
        )

    return max(list_class_orders(job.trial_classes).values(), key=count_matches)


def build_support_label_table(job: UpdateJob) -> np.ndarray:
    """Returns the lookup table from a support's class ids to the labels that the update trains on."""
    include_base = not PROTOCOLS[job.base.protocol].supports_from_val
    table = job.fold.build_channel_table(include_novel=True, include_base=include_base)
    table[list(job.fold.unlearned)] = IGNORE
    return table


def draw_update_schedule(job: UpdateJob, index: DatasetIndex) -> TrainingSchedule:
    training, rule, areas = job.training, _build_eligibility_rule(job), _compute_usable_areas(job.base, index)
    assert training is not None
    if not job.rehearsal:
        supports = np.array(list_support_images([job], index))
        return _build_training_schedule(
            build_base_schedule(supports, training.batch_size, training.support_views, job.step_seed),
            training,
        )
    # The same for every seed, so that all trials of a fold share these images' stored views.
    max_pool_size = training.pool_images and max(training.pool_images, 3 * job.shot)
    pools = [
        samplers.shuffle_pool(rule.select_pool(areas[:, c]), len(areas), c)[:max_pool_size]
        for c in job.base.fold.base[1:]
    ]
    schedule = build_update_schedule(
        list_support_images(job.lineage, index),
        [pool for pool in pools if len(pool)],
        shot=job.shot,
        batch_size=training.batch_size,
        resample=training.resample,
        distinct=training.distinct,
        support_views=training.support_views,
        base_views=training.base_views,
        seed=job.step_seed,
    )
    return _build_training_schedule(schedule, training)


def find_scarce_classes(job: UpdateJob, index: DatasetIndex) -> dict[int, str]:
    """Returns a key of `SCARCITY_DESCRIPTIONS` for each class too scarce for the published sampling rule."""
    rule, areas, fold = _build_eligibility_rule(job), _compute_usable_areas(job.base, index), job.fold
    sampled_classes = [
        *(() if job.supports.listed else fold.learned),
        *(fold.base[1:] if job.training and job.rehearsal else ()),
    ]
    scarcity_by_class = {c: rule.classify_scarcity(areas[:, c]) for c in sorted(sampled_classes)}
    return {c: kind for c, kind in scarcity_by_class.items() if kind}


def check_trainable(plan: Plan, dataset_spec: DatasetSpec, index: DatasetIndex) -> None:
    sampling_base_keys = {job.base.key for job in plan.updates if not job.supports.listed}
    # Jobs with equal values of these fields read the same images.
    distinct_jobs = {
        (j.novel, j.training.filter_novel, j.episode_shots, j.key in sampling_base_keys): j
        for j in reversed(plan.bases)
    }
    for job in reversed(distinct_jobs.values()):
        areas = _compute_usable_areas(job, index)
        if job.key in sampling_base_keys and (
            missing_names := [
                dataset_spec.classes[c]
                for c in dataset_spec.select_scored_classes(job.novel)
                if not areas[:, c].any()
            ]
        ):
            from_val = PROTOCOLS[job.protocol].supports_from_val
            raise InputError(
                f"No {'scored' if from_val else 'training'} image shows {', '.join(missing_names)}, "
                f"novel in fold {dataset_spec.folds.index(job.novel)}"
                f"{', without another novel class' * from_val}. "
                "Add one, or leave that fold out with --folds."
            )
        if not index.train.areas[select_base_images(job, index.train)][
            :, job.fold.base[bool(job.novel) :]
        ].any():
            raise InputError(
                f"{plan.names[job.key]} has no image to train on. Add images of its base classes."
            )
    for update in plan.updates:
        order = _infer_class_order(update, index.update_split)
        for support_index, name in enumerate(update.supports.listed or ()):
            class_id, image = order[support_index // update.shot], index.update_split.index_by_name.get(name)
            if image is None or not index.update_split.areas[image, class_id]:
                reason = (
                    "is not a training image"
                    if image is None
                    else f"shows no {dataset_spec.classes[class_id]}"
                )
                raise InputError(
                    f"Support {support_index + 1} of {plan.names[update.key]}, {name[:80]!r}, {reason}. "
                    "Correct its file in data.support_lists."
                )


def _build_eligibility_rule(job: UpdateJob) -> samplers.EligibilityRule:
    return samplers.EligibilityRule(job.shot, job.supports.min_area, job.supports.benchmark)


def _compute_usable_areas(job: BaseJob, index: DatasetIndex) -> np.ndarray:
    """Returns the areas [images, classes], zeroed where an update may not sample the image for the class."""
    areas, from_val = index.update_split.areas, PROTOCOLS[job.protocol].supports_from_val
    if not job.training.filter_novel and index.extra_supports is None:
        return areas
    areas, novel_counts = areas.copy(), np.count_nonzero(areas[:, job.novel], axis=1)[:, None]
    if job.training.filter_novel:
        areas[:, job.fold.base] *= novel_counts == 0
    if index.extra_supports is not None:
        is_extra = (np.arange(len(areas)) >= len(index.train))[:, None]
        areas[:, job.fold.base] *= ~is_extra
        areas[:, job.novel] *= is_extra & (novel_counts == 1 if from_val else True)
    return areas
