"""The commands that use a trained model: evaluate, predict and export."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orchestrator.commands.exit_status import exit_with_message, report_progress
from orchestrator.commands.notes import print_dataset_notes
from orchestrator.commands.options import (
    DataRoot,
    Dataset,
    MethodFile,
    ModelInput,
    SkipUnreadable,
    split_names,
)


def evaluate(
    model: ModelInput,
    dataset: Dataset,
    data_root: DataRoot = None,
    without: Annotated[str, Option(metavar="A,B", help="Classes whose pixels are not scored.")] = "",
    skip_unreadable: SkipUnreadable = "",
    json_file: Annotated[
        Path | None, Option("--json", metavar="FILE", help="Also write the scores to this file.")
    ] = None,
    method: MethodFile = None,
) -> None:
    """Score a model on a dataset's validation images. Classes are matched by name."""
    with report_progress() as progress:
        from orchestrator import api
        from orchestrator.storage.outputs import check_json_output, write_json

        if json_file:
            check_json_output(json_file, "scores")
        loaded_model = api.Model.load(model, method=method)
        print_dataset_notes(dataset)
        scores = api.evaluate(
            loaded_model,
            dataset,
            data_root=data_root,
            without=split_names(without),
            skip_unreadable=[name.strip() for name in split_names(skip_unreadable)],
            progress=progress,
        )
        print(f"   IoU  over {scores.images} images")
        for name, iou in [*scores.iou.items(), ("(mean)", scores.miou)]:
            print(f"{'–' if iou is None else f'{iou:.2f}':>6}  {name}")
        if scores.unscored:
            print(f"Pixels of {', '.join(scores.unscored)} were not scored.")
        if json_file:
            write_json(dataclasses.asdict(scores), json_file, "scores")


def predict(
    model: ModelInput,
    photos: Annotated[
        list[Path], Argument(metavar="IMAGE_OR_DIR...", help="Directories are read recursively.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Output directory.")],
    output_format: Annotated[
        str,
        Option(
            "--format",
            metavar="NAME",
            help="png (palette masks), coco, labelme, yolo (datasets, with copies of the photos) or geojson.",
        ),
    ] = "png",
    confidence: Annotated[
        bool,
        Option("--confidence", help="Also write confidence maps, and rank the photos to label next."),
    ] = False,
    overlays: Annotated[
        bool, Option("--overlays", help="Also write each mask over its photo, with a legend.")
    ] = False,
    tile: Annotated[
        int | None,
        Option(metavar="PIXELS", help="For mosaics: segment squares of this size, not the whole photo."),
    ] = None,
    method: MethodFile = None,
) -> None:
    """Segment photos, at their original size."""
    with report_progress() as progress:
        from orchestrator import api
        from orchestrator.api.writers.confidence import RANKING_FILE

        masks, problems = api.predict(
            api.Model.load(model, method=method),
            photos,
            out,
            format=output_format,
            confidence=confidence,
            overlays=overlays,
            tile=tile,
            progress=progress,
        )
        print(f"{len(masks)} mask(s) in {out}")
        if confidence and masks:
            print(f"{out / RANKING_FILE} ranks the photos to label next")
    if problems:
        exit_with_message("\n".join(f"Failed: {problem}" for problem in problems), 1)


def export(
    model: ModelInput,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="A file that does not exist yet.")],
    method: MethodFile = None,
) -> None:
    """Write a model as ONNX, after checking that ONNX Runtime gives PyTorch's logits."""
    with report_progress():
        from orchestrator import api

        difference = api.export(api.Model.load(model, method=method), out)
        print(f"{out}: its logits differ from PyTorch's by {difference:.1e} of the largest")
