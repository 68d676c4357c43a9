"""python -m benchmarks.tile COCO_SUBSET OUT IMAGES: builds a COCO-sized data root from symlinks."""

import argparse
import itertools
import json
from collections import defaultdict
from pathlib import Path


def tile_images(root: Path, output_directory: Path, split: str, image_count: int) -> None:
    document = json.loads((root / "annotations" / f"instances_{split}.json").read_bytes())
    annotations_by_image = defaultdict(list)
    for annotation in document["annotations"]:
        annotations_by_image[annotation["image_id"]].append(annotation)
    (output_directory / split).mkdir(parents=True)
    images, annotations = [], []
    for index, image in zip(range(image_count), itertools.cycle(document["images"])):
        name = f"{split}_{index:06}.jpg"
        (output_directory / split / name).symlink_to((root / split / image["file_name"]).resolve())
        images.append(image | {"id": index, "file_name": name})
        annotations += [annotation | {"image_id": index} for annotation in annotations_by_image[image["id"]]]
    (output_directory / "annotations").mkdir(exist_ok=True)
    tiled = json.dumps(document | {"images": images, "annotations": annotations})
    (output_directory / "annotations" / f"instances_{split}.json").write_text(tiled)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.tile", description="Repeats a subset of COCO 2017."
    )
    parser.add_argument("root", type=Path)
    parser.add_argument("output_directory", type=Path, metavar="out")
    parser.add_argument("images", type=int, help="two thirds for training, one third for validation")
    arguments = parser.parse_args()
    for split, thirds in (("train2017", 2), ("val2017", 1)):
        tile_images(arguments.root, arguments.output_directory, split, arguments.images * thirds // 3)


if __name__ == "__main__":
    main()
