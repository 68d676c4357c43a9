"""The validated index of a dataset: each sample's content digest and pixel count per class."""

import hashlib
import io
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image

from popseg_datasets.loading import read_image, read_image_size, read_mask
from popseg_datasets.mask_cache import replace_file
from popseg_datasets.rasters import translate_errors
from popseg_datasets.source import (
    DEFAULT_SCALING,
    IGNORE,
    DataError,
    DatasetSpec,
    Listing,
    PixelScaling,
    ProgressCallback,
    RejectedSample,
    Sample,
)
from popseg_datasets.threads import map_files


@dataclass(frozen=True, eq=False)
class Split:
    samples: Sequence[Sample]
    digests: np.ndarray
    """[N] uint64 hashes of each image file and its labels, and of `scaling` unless it is the default."""
    areas: np.ndarray
    """[N, classes] pixel counts."""
    first_value: int = 0
    scaling: PixelScaling = DEFAULT_SCALING
    stamps: np.ndarray | None = None
    """[N] uint64 hashes of each sample's file metadata at indexing. If None, reads are not verified."""

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the images, the labels and their order. It is independent of file paths."""
        return hashlib.sha256(self.digests.tobytes()).hexdigest()[:16]

    @cached_property
    def index_by_name(self) -> dict[str, int]:
        return {sample.name: index for index, sample in enumerate(self.samples)}

    def read_sample(
        self, image_index: int, model_scaling: PixelScaling | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the image and its labels. Raises `DataError` if either has changed since indexing."""
        sample = self.samples[image_index]
        scaling = model_scaling or self.scaling
        image = read_image(
            sample.image, upright=sample.upright, scaling=scaling, check_range=scaling != self.scaling
        )
        return image, self.read_labels(image_index)

    def read_labels(self, image_index: int) -> np.ndarray:
        sample = self.samples[image_index]
        labels = read_mask(sample.mask, self.first_value)
        # Checked after reading, so that a write during the read is detected. The digest is the slow path.
        if (
            self.stamps is not None
            and _compute_stamp(sample, self.scaling) != self.stamps[image_index]
            and _compute_digest(sample, labels, self.scaling) != self.digests[image_index]
        ):
            raise DataError(
                f"{sample.image} or its mask has changed since the data set was indexed. "
                "Run the command again to use the new content."
            )
        return labels

    def concatenate(self, other: Split) -> Split:
        stamps = None if self.stamps is None or other.stamps is None else np.r_[self.stamps, other.stamps]
        return replace(
            self,
            samples=[*self.samples, *other.samples],
            digests=np.concatenate([self.digests, other.digests]),
            areas=np.concatenate([self.areas, other.areas]),
            stamps=stamps,
        )

    def select_images(self, image_indices: np.ndarray) -> Split:
        return replace(
            self,
            samples=[self.samples[image_index] for image_index in image_indices],
            digests=self.digests[image_indices],
            areas=self.areas[image_indices],
            stamps=None if self.stamps is None else self.stamps[image_indices],
        )


@dataclass(frozen=True, eq=False)
class DatasetIndex:
    train: Split
    val: Split
    benchmark: bool
    """Whether scores are comparable with published ones."""
    is_full_benchmark: bool
    """Whether the listing was the complete benchmark, before any subset was selected."""
    extra_supports: Split | None = None
    """Candidate support images that are not in the training split."""
    mask_values: Sequence[int | None] = ()
    """Each class's value in the user's masks, if it differs from the class id."""
    skipped: tuple[str, ...] = ()
    """The names of the samples that `skip_unreadable` excluded."""

    @cached_property
    def update_split(self) -> Split:
        """The training images, followed by `extra_supports`."""
        return self.train if self.extra_supports is None else self.train.concatenate(self.extra_supports)

    def sample_validation(self, count: int) -> DatasetIndex:
        """Returns a copy with a deterministic pseudo-random subset of `count` validation images."""
        return replace(
            self, val=self.val.select_images(np.sort(np.argsort(self.val.digests, kind="stable")[:count]))
        )

    def hold_out_validation(self, fraction: float) -> DatasetIndex:
        """Returns a copy that moves a deterministic `fraction` of the training images to validation.

        The original validation split is discarded. If there are `extra_supports`, they are split instead of
        the training images, as they come from the scored dataset.
        """
        split = self.extra_supports or self.train
        order = np.argsort(split.digests, kind="stable")
        count = max(1, round(fraction * len(order)))
        remaining, held_out = (split.select_images(np.sort(part)) for part in (order[count:], order[:count]))
        index = replace(self, val=held_out, benchmark=False)
        return (
            replace(index, extra_supports=remaining)
            if self.extra_supports
            else replace(index, train=remaining)
        )

    def limit_validation(self, count: int) -> DatasetIndex:
        """Returns a copy with `count` validation images, selected greedily for class coverage."""
        if count >= len(self.val):
            return self
        is_present = self.val.areas > 0
        selection_counts = np.zeros(is_present.shape[1])
        is_selected = np.zeros(len(self.val), bool)
        for _ in range(count):
            best_index = np.where(is_selected, -1, is_present @ (1 / (1 + selection_counts) ** 4)).argmax()
            is_selected[best_index] = True
            selection_counts += is_present[best_index]
        return replace(self, val=self.val.select_images(np.flatnonzero(is_selected)), benchmark=False)


def build_index(
    dataset_spec: DatasetSpec,
    listing: Listing,
    cache_directory: Path,
    progress: ProgressCallback,
    skip_unreadable: Sequence[str] = (),
) -> DatasetIndex:
    """Returns the index of `listing`, reading only the files that changed since the cached index.

    Raises `DataError` for an unreadable sample, unless `skip_unreadable` names it or one of its files.
    """
    listing, skipped = skip_samples(dataset_spec, listing, skip_unreadable)
    if listing.rejected:
        count = len(listing.rejected)
        hint = f" `popseg check` lists the problems of all {count} samples." * (count > 1)
        raise DataError(listing.rejected[0].problem + hint)
    if shared_names := {sample.name for sample in listing.train} & {sample.name for sample in listing.val}:
        raise DataError(
            f"{min(shared_names)} is listed for both training and validation. Remove it from one list."
        )
    for split_name, samples in (("training", listing.train), ("validation", listing.val)):
        if not samples and dataset_spec.family != "own":  # A custom dataset may omit a split.
            raise DataError(
                f"The data root has no {split_name} images of {dataset_spec.title}. Check --data-root."
            )
    train = _index_split(dataset_spec, listing.train, listing.scaling, "training", cache_directory, progress)
    val = _index_split(dataset_spec, listing.val, listing.scaling, "validation", cache_directory, progress)
    supports = (
        _index_split(dataset_spec, listing.supports, listing.scaling, "support", cache_directory, progress)
        if listing.supports
        else None
    )
    return DatasetIndex(
        train,
        val,
        extra_supports=supports,
        benchmark=listing.benchmark and not skipped,
        is_full_benchmark=listing.benchmark,
        mask_values=listing.mask_values or dataset_spec.mask_values,
        skipped=skipped,
    )


def skip_samples(
    dataset_spec: DatasetSpec, listing: Listing, names: Sequence[str]
) -> tuple[Listing, tuple[str, ...]]:
    """Returns the listing without the unreadable samples that `names` match, and those samples' names.

    A name is a sample's, or the last components of a file's path. A readable sample is always kept.
    """
    if not names:
        return listing, ()
    suffixes = tuple(
        "/" + unicodedata.normalize("NFC", name).replace("\\", "/").lstrip("/") for name in names
    )

    def matches_name(*paths: str) -> bool:
        return any(f"/{unicodedata.normalize('NFC', path)}".endswith(suffixes) for path in paths)

    rejected = list(listing.rejected)
    for sample in (*listing.train, *listing.val, *listing.supports):
        if matches_name(sample.name, sample.image, sample.mask):
            try:
                _inspect_sample(dataset_spec, listing.scaling, sample)
            except DataError as error:
                rejected.append(RejectedSample(sample.name, (sample.image, sample.mask), str(error)))
    skipped = {rejection.name for rejection in rejected if matches_name(rejection.name, *rejection.files)}
    train, val, supports = (
        [sample for sample in split if sample.name not in skipped]
        for split in (listing.train, listing.val, listing.supports)
    )
    remaining = [rejection for rejection in rejected if rejection.name not in skipped]
    listing = replace(listing, train=train, val=val, supports=supports, rejected=remaining)
    return listing, tuple(sorted(skipped))


def compute_file_signature(paths: Sequence[str]) -> str:
    """Returns a hash of the paths, sizes and timestamps of `paths`, without reading their content."""
    signature = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path for each of COCO's files costs seconds)
        except OSError as error:
            raise DataError(
                f"{path} is listed but missing. Restore it, or remove it from the list."
            ) from error
        signature.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"))
    return signature.hexdigest()[:24]


def _compute_stamp(sample: Sample, scaling: PixelScaling) -> int:
    signature = compute_file_signature([sample.image, sample.mask]) + _encode_scaling(scaling)
    return int.from_bytes(hashlib.sha256(signature.encode()).digest()[:8])


def _encode_scaling(scaling: PixelScaling) -> str:
    return "" if scaling == DEFAULT_SCALING else repr((scaling.bands, scaling.value_range))


def _compute_digest(sample: Sample, labels: np.ndarray, scaling: PixelScaling) -> int:
    with translate_errors(sample.image, "image"):
        digest = hashlib.sha256(Path(sample.image).read_bytes())
    digest.update(labels.tobytes())
    digest.update(_encode_scaling(scaling).encode())
    return int.from_bytes(digest.digest()[:8])


def _index_split(
    dataset_spec: DatasetSpec,
    samples: Sequence[Sample],
    scaling: PixelScaling,
    split_name: str,
    cache_directory: Path,
    progress: ProgressCallback,
) -> Split:
    stamps = np.array([_compute_stamp(sample, scaling) for sample in samples], np.uint64)
    mask_directories = [Path(sample.mask).parent for sample in samples[:1]]
    cache_key = ascii(
        [
            len(dataset_spec.classes),
            dataset_spec.first_value,
            mask_directories,
            [sample.image for sample in samples],
        ]
    )
    file = (
        cache_directory / f"{dataset_spec.family}-{hashlib.sha256(cache_key.encode()).hexdigest()[:24]}.npy"
    )
    try:
        table = np.load(file)
    except FileNotFoundError, EOFError, ValueError:
        row_type = [("stamp", "<u8"), ("digest", "<u8"), ("areas", "<i4", (len(dataset_spec.classes),))]
        table = np.zeros(len(samples), row_type)
    if changed_rows := np.flatnonzero(table["stamp"] != stamps).tolist():
        inspect = partial(_inspect_sample, dataset_spec, scaling)
        results = map_files(
            inspect, [samples[i] for i in changed_rows], f"Checking {split_name} images", progress
        )
        for row, result in zip(changed_rows, results, strict=True):
            table[row] = (stamps[row], *result)
        cache_directory.mkdir(parents=True, exist_ok=True)
        np.save(buffer := io.BytesIO(), table)
        replace_file(file, buffer.getvalue())
    return Split(
        samples, table["digest"].copy(), table["areas"].copy(), dataset_spec.first_value, scaling, stamps
    )


def _inspect_sample(
    dataset_spec: DatasetSpec, scaling: PixelScaling, sample: Sample
) -> tuple[int, np.ndarray]:
    labels = read_mask(sample.mask, dataset_spec.first_value)
    # An upright sample had its size checked when its mask was converted.
    height, width = labels.shape if sample.upright else read_image_size(sample.image)
    if labels.shape != (height, width):
        raise DataError(
            f"{sample.mask} is {labels.shape[1]}x{labels.shape[0]}, but {sample.image} is {width}x{height}. "
            "Give the mask the size of its image."
        )
    counts = np.array(Image.fromarray(labels).histogram())
    class_count = len(dataset_spec.classes)
    if counts[class_count:IGNORE].any():
        value = class_count + int(counts[class_count:IGNORE].argmax()) + dataset_spec.first_value
        raise DataError(
            f"{sample.mask} holds the value {value}, but {dataset_spec.title} has only "
            f"{dataset_spec.first_value} to {class_count - 1 + dataset_spec.first_value}, and {IGNORE} for "
            "ignored pixels. Correct the mask."
        )
    return _compute_digest(sample, labels, scaling), counts[:class_count]
