"""COCO-20i to VOC: COCO's classes, folds and training images, with VOC's supports and validation images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from popseg_datasets.builtin import coco, voc
from popseg_datasets.index import compute_file_signature
from popseg_datasets.loading import read_mask
from popseg_datasets.mask_cache import MaskCache
from popseg_datasets.source import IGNORE, DataError, Listing, ProgressCallback, Sample, Transfer
from popseg_datasets.threads import map_files

_COCO_NAMES = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_CLASS_IDS = tuple(coco.CLASSES.index(_COCO_NAMES.get(name, name)) for name in voc.CLASSES)


def list_samples(root: Path, mask_cache_directory: Path, progress: ProgressCallback) -> Listing:
    coco_root = _find_root(root, "COCO", ["annotations/instances_train201[47].json"])
    voc_root = _find_root(
        root, "VOC", [f"{parent}ImageSets/Segmentation/val.txt" for parent in ("VOCdevkit/VOC2012/", "")]
    )
    source = coco.list_samples(coco_root, mask_cache_directory, progress)
    target = voc.list_samples(voc_root, mask_cache_directory, progress)
    cache = MaskCache(mask_cache_directory, "voc-as-coco", voc_root)
    samples = _convert_masks([*target.train, *target.val], cache, progress)
    return Listing(
        source.train,
        samples[len(target.train) :],
        benchmark=source.benchmark and target.benchmark,
        supports=samples[: len(target.train)],
    )


def _find_root(root: Path, title: str, patterns: Sequence[str]) -> Path:
    """Returns `root`, or else its only subdirectory, in which a path matches one of `patterns`."""
    for candidates in ([root], sorted(path for path in root.iterdir() if path.is_dir())):
        matches = [path for path in candidates if any(any(path.glob(pattern)) for pattern in patterns)]
        if len(matches) > 1:
            raise DataError(f"{matches[0]} and {matches[1]} both hold {title}. Keep one in --data-root.")
        if matches:
            return matches[0].resolve()
    raise DataError(
        f"Neither {root} nor a subdirectory has {title}'s {patterns[0]}. "
        "Point --data-root at a directory that holds both COCO and VOC, or links to them."
    )


def _convert_masks(samples: Sequence[Sample], cache: MaskCache, progress: ProgressCallback) -> list[Sample]:
    """Returns `samples` with masks in `cache` whose values are COCO's class ids."""
    table = np.array([*_CLASS_IDS, *[IGNORE] * (IGNORE + 1 - len(_CLASS_IDS))], np.uint8)

    def convert_mask(sample: Sample) -> None:
        labels = read_mask(sample.mask, 0)
        if (is_invalid := (labels >= len(_CLASS_IDS)) & (labels != IGNORE)).any():
            raise DataError(
                f"{sample.mask} holds the value {labels[is_invalid][0]}, which is no class of VOC. "
                "Correct the mask."
            )
        cache.write_mask(f"{sample.name}.png", table[labels])

    cache.load_or_build(
        compute_file_signature([sample.mask for sample in samples]),
        lambda: len(list(map_files(convert_mask, samples, "Converting VOC's masks", progress))),
    )
    return [sample._replace(mask=f"{cache.directory}/{sample.name}.png") for sample in samples]


DATASET_SPEC = replace(
    coco.DATASET_SPEC,
    name="coco-to-voc",
    title="COCO-20i to PASCAL VOC",
    sizes=(coco.DATASET_SPEC.sizes[0], voc.DATASET_SPEC.sizes[1]),
    list_samples=list_samples,
    archives=(*coco.DATASET_SPEC.archives, *voc.DATASET_SPEC.archives),
    variant_of="coco",
    transfer=Transfer(coco.DATASET_SPEC, voc.DATASET_SPEC, _CLASS_IDS),
)
