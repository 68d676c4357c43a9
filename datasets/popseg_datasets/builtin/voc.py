"""PASCAL-5i: VOC 2012 with the extra training masks of SBD."""

import hashlib
from dataclasses import replace
from pathlib import Path

from popseg_datasets.id_lists import read_ids
from popseg_datasets.source import (
    Archive,
    DataError,
    DatasetSpec,
    Listing,
    ProgressCallback,
    Sample,
    find_directory,
)

CLASSES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip

# SHA-256 of the benchmark's 10,582 and 1,449 ids, sorted, one on each line.
_BENCHMARK_ID_DIGESTS = (
    "d1326bd532648d73bc4b1bd275434eba81930982dc7401a65a8cecb26c028e24",
    "cdc1326d12f69ce5153aa5da04a4d8783e146868d42d19f82f44e74b97ac907d",
)
_SBD_DIRECTORIES = (
    "benchmark_RELEASE/dataset/cls",
    "benchmark/benchmark_RELEASE/dataset/cls",
    "dataset/cls",
    "cls",
)


def list_samples(root: Path, mask_cache_directory: Path, progress: ProgressCallback) -> Listing:
    voc_directory = find_directory(
        root, ["VOCdevkit/VOC2012", "VOC2012", "."], "JPEGImages", "VOCdevkit/VOC2012"
    )
    list_directory = voc_directory / "ImageSets" / "Segmentation"
    sbd_directories = [
        parent / directory
        for parent in (root, voc_directory.parent, voc_directory)
        for directory in _SBD_DIRECTORIES
    ]
    extra_masks = _find_masks(sbd_directories, ".mat") | _find_masks(
        [voc_directory / "SegmentationClassAug"], ".png"
    )
    masks = extra_masks | _find_masks(
        [voc_directory / "SegmentationClass"], ".png"
    )  # More precise than SBD's.

    val = sorted(read_ids(list_directory / "val.txt"))
    if (list_directory / "trainaug.txt").exists():
        train = sorted(read_ids(list_directory / "trainaug.txt"))
    elif extra_masks:
        # SBD's training split overlaps VOC's validation set.
        train = sorted({*read_ids(list_directory / "train.txt"), *extra_masks} - set(val))
    else:
        raise DataError(
            f"{root} has VOC 2012 without SBD's masks. Unpack SBD's benchmark.tgz there, add "
            f"SegmentationClassAug, or list the images to train on in {list_directory / 'trainaug.txt'}."
        )

    def build_sample(name: str) -> Sample:
        if name not in masks:
            raise DataError(
                f"{name[:80]!r} is listed in {list_directory} but has no mask in SegmentationClass, "
                "SegmentationClassAug or SBD. Add the mask, or remove the id from the list."
            )
        return Sample(name, f"{voc_directory}/JPEGImages/{name}.jpg", masks[name])

    is_benchmark = (_compute_id_digest(train), _compute_id_digest(val)) == _BENCHMARK_ID_DIGESTS
    return Listing([build_sample(name) for name in train], [build_sample(name) for name in val], is_benchmark)


def _find_masks(directories: list[Path], suffix: str) -> dict[str, str]:
    return {file.stem: str(file) for directory in directories for file in directory.glob(f"[!.]*{suffix}")}


def _compute_id_digest(names: list[str]) -> str:
    return hashlib.sha256("".join(f"{name}\n" for name in names).encode()).hexdigest()


DATASET_SPEC = DatasetSpec(
    name="voc",
    title="PASCAL-5i",
    classes=CLASSES,
    folds=[tuple(range(5 * fold + 1, 5 * fold + 6)) for fold in range(4)],
    sizes=(10_582, 1_449),
    list_samples=list_samples,
    archives=(
        Archive(
            "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar",
            2_000_000_000,
            "md5:6cd6e144f989b92b3379bac3b3de84fd",
        ),
        Archive(
            "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/benchmark.tgz",
            1_400_000_000,
            "md5:82b4d87ceb2ed10f6038a1cba92111cb",
        ),
    ),
)

VOC_10I_SPEC = replace(
    DATASET_SPEC,
    name="voc-10i",
    title="PASCAL-10i",
    folds=[tuple(range(1, 11)), tuple(range(11, 21))],
    variant_of="voc",
)
