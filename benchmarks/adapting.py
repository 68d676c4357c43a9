"""python -m benchmarks.adapting MODEL DATASET.yaml CLASS...: measures IoU after `adapt`, over three seeds.

MODEL must be trained without those classes. Each seed samples five of the 40 training images in which a class
has the largest area.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from orchestrator import api
from orchestrator.api.data import ignore_progress, open_dataset
from popseg_datasets.index import Split
from popseg_datasets.source import IGNORE

_SEED_COUNT, _SHOTS, _CANDIDATE_COUNT = 3, 5, 40


def write_supports(
    directory: Path, train: Split, images: Sequence[int], labelled_classes: dict[int, str]
) -> Path:
    """Writes a support dataset and returns its YAML path. Pixels outside `labelled_classes` become 0."""
    for part in ("images", "masks"):
        (directory / part).mkdir(parents=True)
    for image in set(images):
        image_path, labels = Path(train.samples[image].image), train.read_labels(image)
        (directory / "images" / image_path.name).symlink_to(image_path)
        keep_mask = np.isin(
            labels, [*labelled_classes, *[IGNORE] * (len(labelled_classes) == train.areas.shape[1] - 1)]
        )
        Image.fromarray(labels * keep_mask).save(directory / "masks" / f"{image_path.stem}.png")
    file = directory / "supports.yaml"
    file.write_text(
        json.dumps({"classes": labelled_classes, "train": {"images": "images", "masks": "masks"}})
    )
    return file


def measure_adaptation(
    model: api.Model,
    dataset: Path,
    evaluation_dataset: Path,
    new_classes: Sequence[str],
    scenario: str,
    settings: Sequence[str],
) -> str:
    dataset_spec, index = open_dataset(dataset, None, ignore_progress)
    names = {dataset_spec.classes.index(name): name for name in new_classes}
    initial_miou, rows = api.evaluate(model, evaluation_dataset, without=new_classes).miou, []
    for seed in range(_SEED_COUNT):
        rng, areas = np.random.default_rng(seed), index.train.areas
        supports_by_class = {
            class_id: rng.choice(
                np.argsort(-areas[:, class_id])[:_CANDIDATE_COUNT], _SHOTS, replace=False
            ).tolist()
            for class_id in names
        }
        all_supports = [image for images in supports_by_class.values() for image in images]
        steps = {
            "all classes labelled": [(all_supports, dict(list(enumerate(dataset_spec.classes))[1:]))],
            "only new classes labelled": [(all_supports, names)],
            "one after the other": [
                (supports_by_class[class_id], {class_id: name}) for class_id, name in names.items()
            ],
        }[scenario]
        adapted, start = model, time.perf_counter()
        for images, labelled_classes in steps:
            with tempfile.TemporaryDirectory() as directory:
                adapted = api.adapt(
                    adapted,
                    write_supports(Path(directory), index.train, images, labelled_classes),
                    settings=settings,
                )
        seconds, iou = time.perf_counter() - start, api.evaluate(adapted, evaluation_dataset).iou
        rows.append(
            [
                *(iou[name] or 0 for name in new_classes),
                api.evaluate(adapted, evaluation_dataset, without=new_classes).miou - initial_miou,
                seconds,
            ]
        )
    *ious, change, seconds = np.mean(rows, axis=0)
    iou_text = ", ".join(f"{name} {value:.1f}" for name, value in zip(new_classes, ious, strict=True))
    return f"{scenario}: {iou_text}; old classes {initial_miou:.1f}, {change:+.2f}; {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.adapting", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("classes", nargs="+")
    arguments = parser.parse_args()
    for scenario in ("all classes labelled", "only new classes labelled", "one after the other"):
        print(
            measure_adaptation(
                api.Model.load(arguments.model),
                arguments.dataset,
                arguments.dataset,
                arguments.classes,
                scenario,
                [],
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
