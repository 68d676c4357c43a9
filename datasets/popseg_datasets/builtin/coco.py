"""COCO-20i, from the official instance annotations."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from popseg_datasets.index import compute_file_signature
from popseg_datasets.mask_cache import MaskCache
from popseg_datasets.rasters import MAX_PIXELS
from popseg_datasets.source import (
    Archive,
    DataError,
    DatasetSpec,
    Listing,
    ProgressCallback,
    Sample,
    find_directory,
)
from popseg_datasets.threads import map_files

CLASSES = (
    "background", "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse",
    "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie",
    "suitcase", "frisbee", "skis", "snowboard", "sports ball", "kite", "baseball bat", "baseball glove",
    "skateboard", "surfboard", "tennis racket", "bottle", "wine glass", "cup", "fork", "knife", "spoon",
    "bowl", "banana", "apple", "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut",
    "cake", "chair", "couch", "potted plant", "bed", "dining table", "toilet", "tv", "laptop", "mouse",
    "remote", "keyboard", "cell phone", "microwave", "oven", "toaster", "sink", "refrigerator", "book",
    "clock", "vase", "scissors", "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip

_BENCHMARK_SIZES = (82_081, 40_137)


class ImageAnnotations(NamedTuple):
    """The polygons of one image as (class id, vertices), in annotation order."""

    file_name: str
    height: int
    width: int
    polygons: list[tuple[int, np.ndarray]]


def list_samples(root: Path, mask_cache_directory: Path, progress: ProgressCallback) -> Listing:
    expected_layout = "annotations/ and train2014/ (or train2017/)"
    dataset_directory = find_directory(root, [".", "coco"], "annotations", expected_layout)
    years = [
        year
        for year in (2014, 2017)
        if (dataset_directory / f"annotations/instances_train{year}.json").exists()
    ]
    if not years:
        raise DataError(
            f"{dataset_directory / 'annotations'} has neither instances_train2014.json nor "
            "instances_train2017.json. Unpack COCO's annotation archive into the data root."
        )
    splits = []
    for split in (f"train{years[0]}", f"val{years[0]}"):
        image_directory = find_directory(dataset_directory, [".", "images"], split, expected_layout) / split
        annotation_file = dataset_directory / f"annotations/instances_{split}.json"
        splits.append(
            _list_rasterized_samples(
                annotation_file,
                image_directory,
                mask_cache_directory,
                progress,
            )
        )
    train, val = splits
    return Listing(train, val, benchmark=(len(train), len(val)) == _BENCHMARK_SIZES)


def _list_rasterized_samples(
    annotation_file: Path, image_directory: Path, mask_cache_directory: Path, progress: ProgressCallback
) -> list[Sample]:
    """Returns the samples of `annotation_file`. Their masks are cached until that file changes."""
    if not annotation_file.is_file():
        raise DataError(f"{annotation_file} is missing. Unpack COCO's annotation archive into the data root.")
    cache = MaskCache(mask_cache_directory, annotation_file.stem, annotation_file)

    def rasterize_masks() -> list[tuple[str, str]]:
        annotations = _read_annotations(annotation_file)
        return list(
            map_files(
                partial(_write_mask, cache), annotations, f"Drawing {image_directory.name} masks", progress
            )
        )

    return [
        Sample(stem, f"{image_directory}/{file_name}", f"{cache.directory}/{stem}.png")
        for stem, file_name in cache.load_or_build(
            compute_file_signature([str(annotation_file)]), rasterize_masks
        )
    ]


def _read_annotations(annotation_file: Path) -> list[ImageAnnotations]:
    """Returns the polygons of each image, excluding crowd regions and images with only crowd regions."""
    try:
        document = json.loads(annotation_file.read_bytes())
        name_by_category = {category["id"]: category["name"] for category in document["categories"]}
        if unknown_names := set(name_by_category.values()) - set(CLASSES[1:]):
            raise ValueError(f"{min(unknown_names)!r} is not a COCO category")
        class_by_category = {category: CLASSES.index(name) for category, name in name_by_category.items()}
        polygons: dict[int, list[tuple[int, np.ndarray]]] = defaultdict(list)
        for annotation in document["annotations"]:
            if not annotation.get("iscrowd"):
                polygons[annotation["image_id"]] += [
                    (
                        class_by_category[annotation["category_id"]],
                        np.array(points).astype(np.int32).reshape(-1, 2),
                    )
                    for points in annotation["segmentation"]
                ]
        annotations = [
            ImageAnnotations(
                image["file_name"], int(image["height"]), int(image["width"]), polygons[image["id"]]
            )
            for image in document["images"]
            if image["id"] in polygons
        ]
        for image in annotations:
            if not 0 < image.height * image.width <= MAX_PIXELS:
                raise ValueError(f"{image.file_name} has the invalid size {image.width}x{image.height}")
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"{annotation_file} is not a COCO instances file ({type(error).__name__}: {error}). "
            "Replace it with the official one."
        ) from error
    return sorted(annotations, key=lambda image: image.file_name)


def _write_mask(cache: MaskCache, annotations: ImageAnnotations) -> tuple[str, str]:
    """Rasterizes `annotations` into `cache`, and returns the image's stem and file name.

    As in POP's release, vertices are truncated and later annotations overwrite earlier ones.
    """
    mask = np.zeros((annotations.height, annotations.width), np.uint8)
    for class_id, vertices in annotations.polygons:
        if len(vertices):
            cv2.fillPoly(mask, [vertices], (class_id,))
    stem = Path(annotations.file_name).stem
    cache.write_mask(f"{stem}.png", mask)
    return stem, annotations.file_name


_BASE_URL = "http://images.cocodataset.org"

DATASET_SPEC = DatasetSpec(
    name="coco",
    title="COCO-20i",
    classes=CLASSES,
    folds=[tuple(range(fold + 1, 81, 4)) for fold in range(4)],
    sizes=_BENCHMARK_SIZES,
    list_samples=list_samples,
    archives=(
        Archive(
            f"{_BASE_URL}/annotations/annotations_trainval2014.zip",
            250_000_000,
            "md5:0a379cfc70b0e71301e0f377548639bd",
        ),
        Archive(f"{_BASE_URL}/zips/train2014.zip", 13_500_000_000, "md5:0da8c0bd3d6becc4dcb32757491aca88"),
        Archive(f"{_BASE_URL}/zips/val2014.zip", 6_600_000_000, "md5:a3d79f5ed8d289b7a7554ce06a5782b3"),
    ),
)
