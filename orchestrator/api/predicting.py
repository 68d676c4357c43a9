"""Segments photo files and directories, and writes the masks to an output directory."""

import itertools
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from orchestrator.api.data import ignore_progress
from orchestrator.api.model import Model, PathLike
from orchestrator.api.overlays import append_legend, draw_overlay
from orchestrator.api.writers.base import IMAGE_DIRECTORY, MaskWriter, Photo
from orchestrator.api.writers.confidence import ConfidenceWriter
from orchestrator.api.writers.output_directory import OutputDirectory
from orchestrator.api.writers.table import WRITER_BY_FORMAT
from orchestrator.errors import InputError, OutputError, build_unknown_name_error
from orchestrator.storage.outputs import write_png
from popseg_datasets.loading import list_image_files, read_image
from popseg_datasets.rasters import open_image, read_header, read_raster
from popseg_datasets.scaling import describe_scaling, fit_scaling, measure_range, select_bands
from popseg_datasets.source import DataError, PixelScaling, ProgressCallback

_MAX_OVERLAY_SIZE = 2048
_logger = logging.getLogger(__name__)


class Predictions(NamedTuple):
    masks: dict[Path, Path]
    """The file that holds each mask, keyed by the path of its photo."""
    problems: list[str]
    """An error message for each photo that failed."""


def predict(
    model: Model,
    photos: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    format: str = "png",
    confidence: bool = False,
    overlays: bool = False,
    tile: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Predictions:
    """Writes the mask of each of `photos` to the directory `out`, mirroring their subdirectories.

    `format` is png, coco, labelme, yolo or geojson. `confidence` adds a confidence map for each photo, and
    uncertainty.csv. It overwrites only files that popseg wrote and that have not been modified since.
    """
    if format not in WRITER_BY_FORMAT:
        raise build_unknown_name_error("format", format, WRITER_BY_FORMAT)
    output_path = Path(out).expanduser().absolute()
    if os.path.realpath(output_path) == os.path.realpath(_normalize_path(out)):
        output_path = _normalize_path(out)  # As the photos' paths are, to which it is compared.
    if not next(path for path in (output_path, *output_path.parents) if path.exists()).is_dir():
        raise InputError(f"--out {output_path} is a file, or lies below one. Pass a directory.")
    input_paths = [photos] if isinstance(photos, str | os.PathLike) else list(photos)
    output_directory = OutputDirectory(output_path)
    relative_paths = _list_photos(list(map(_normalize_path, input_paths)), output_directory)
    writer = WRITER_BY_FORMAT[format](
        output_directory, model.metadata.classes[model.metadata.hidden_background :]
    )
    confidence_writer = None
    if confidence:
        model.predictor.check_confidence_support()
        confidence_writer = ConfidenceWriter(output_directory, writer.preview_prefix)
    names = _choose_output_names(
        {file: writer.choose_relative_path(file, path) for file, path in relative_paths.items()},
        [".png", *[".overlay.png"] * overlays, *[".confidence.png"] * confidence],
    )
    scaling = _complete_scaling(model.metadata.scaling, names)
    predictions = Predictions({}, [])
    for completed_count, photo in enumerate(itertools.starmap(Photo, names.items()), start=1):
        try:
            pixels = read_image(str(photo.file), upright=True, scaling=scaling, check_range=True)
            if confidence_writer:
                mask, confidence_map = model.predictor.predict_with_confidence(pixels, tile)
            else:
                mask = model.segment(pixels, tile)
            predictions.masks[photo.file] = writer.write_mask(mask, photo)
            if confidence_writer:
                confidence_writer.write_map(confidence_map, photo)
            if overlays:
                _write_overlay(pixels, mask, photo, writer)
        except (DataError, OutputError) as error:
            predictions.problems.append(str(error))
        progress("Predicting", completed_count, len(names))
    if predictions.masks:
        writer.write_index()
        if confidence_writer:
            confidence_writer.write_ranking()
    return predictions


def _normalize_path(path: PathLike) -> Path:
    """Returns the absolute form of `path` without `..` components. Symbolic links are not resolved."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def _write_overlay(pixels: np.ndarray, mask: np.ndarray, photo: Photo, writer: MaskWriter) -> None:
    pixel_counts = Image.fromarray(mask).histogram()
    present_classes = [model_class for model_class in writer.classes if pixel_counts[model_class.value]]
    image = append_legend(draw_overlay(pixels, mask, present_classes, _MAX_OVERLAY_SIZE), present_classes)
    name = f"{writer.preview_prefix}{photo.output_name}.overlay.png"
    write_png(image, writer.directory.path / name, "overlay")


def _complete_scaling(scaling: PixelScaling, photos: Iterable[Path]) -> PixelScaling:
    """Returns `scaling`. If it has no value range, fits one to all high-bit-depth files of `photos`."""
    if scaling.value_range:
        return scaling
    ranges = []
    for file in photos:
        with suppress(DataError):  # It is reported when the photo is segmented.
            if read_header(file).may_exceed_8_bits:
                ranges.append(measure_range(select_bands(read_raster(file, "image"), scaling.bands, file)))
    if (scaling := fit_scaling(scaling, ranges)).value_range:
        _logger.warning("The model was trained on 8-bit photos. %s", describe_scaling(scaling))
    return scaling


def _list_photos(paths: list[Path], output_directory: OutputDirectory) -> dict[Path, Path]:
    """Maps each photo under `paths` to its path relative to their common directory.

    Files that popseg wrote to `output_directory` are skipped, unless `paths` names them or, for copies of
    photos, their directory.
    """
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{missing[0]} does not exist. Check the path.")
    candidates = [file for path in paths for file in (list_image_files(path) if path.is_dir() else [path])]
    explicit_paths = set(paths)
    copy_directory = output_directory.path / IMAGE_DIRECTORY
    includes_copies = any(path.is_relative_to(copy_directory) for path in paths)

    def is_output(file: Path) -> bool:
        if not file.is_relative_to(output_directory.path):
            return False
        if output_directory.has_written(file):
            return not (includes_copies and file.is_relative_to(copy_directory))
        return _is_popseg_output(file)

    files = [file for file in dict.fromkeys(candidates) if file in explicit_paths or not is_output(file)]
    if not files:
        raise InputError(
            f"There are no images in {', '.join(map(str, paths)) or 'an empty list'}. Check the path."
        )
    common_directory = os.path.commonpath([path if path.is_dir() else path.parent for path in paths])
    return {file: file.relative_to(common_directory) for file in files}


def _choose_output_names(photos: dict[Path, Path], suffixes: list[str]) -> dict[Path, str]:
    """Returns an output name for each photo, unique with all `suffixes` on case-insensitive file systems.

    A name is the photo's stem or, after a collision, its file name, with a numeric suffix if necessary.
    """

    def list_outputs(name: str) -> set[str]:
        return {unicodedata.normalize("NFC", name + suffix).casefold() for suffix in suffixes}

    stems = {file: str(path.with_suffix("")) for file, path in photos.items()}
    use_counts = Counter(output for stem in stems.values() for output in list_outputs(stem))
    names = {
        file: stem
        for file, stem in stems.items()
        if all(use_counts[output] == 1 for output in list_outputs(stem))
    }
    used_outputs = {output for name in names.values() for output in list_outputs(name)}
    for file, path in photos.items():
        if file not in names:
            candidates = itertools.chain(
                [str(path)], (f"{path}-{suffix_index}" for suffix_index in itertools.count(2))
            )
            names[file] = next(name for name in candidates if used_outputs.isdisjoint(list_outputs(name)))
            used_outputs |= list_outputs(names[file])
    return {file: names[file] for file in photos}


def _is_popseg_output(file: Path) -> bool:
    try:
        with open_image(file, "image") as image:
            return image.info.get("Software") == "popseg"
    except DataError:
        return False
