"""Draws masks over photos, for visual inspection."""

from collections.abc import Sequence
from functools import cache
from importlib import metadata

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from orchestrator.api.classes import ModelClass, build_palette

_LINE_HEIGHT = 20


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    """Loads matplotlib's DejaVu Sans, because Pillow's default font has only Latin glyphs."""
    file = metadata.distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(file), 14)


def draw_overlay(
    photo: np.ndarray, mask: np.ndarray, classes: Sequence[ModelClass], max_size: int
) -> Image.Image:
    """Returns `photo` tinted by `mask`, downscaled to at most `max_size` pixels on its longer side.

    Background and unlabelled pixels are not tinted.
    """
    scale = min(1, max_size / max(mask.shape))
    size = [max(1, round(length * scale)) for length in mask.shape[::-1]]
    photo, mask = (
        cv2.resize(photo, size, interpolation=cv2.INTER_AREA),
        cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT),
    )
    is_tinted = np.isin(
        mask, [model_class.value for model_class in classes if model_class.name != "background"]
    )
    return Image.fromarray(
        np.where(
            is_tinted[..., None],
            photo // 2 + build_palette(classes).take(mask.astype(int), axis=0) // 2,
            photo,
        )
    )


def append_legend(image: Image.Image, classes: Sequence[ModelClass]) -> Image.Image:
    """Returns a copy of `image` with a legend of `classes` below it."""
    legend_classes = [model_class for model_class in classes if model_class.name != "background"]
    column_width = 2 * _LINE_HEIGHT + max(
        (round(_load_font().getlength(model_class.name[:40])) for model_class in legend_classes), default=0
    )
    column_count = max(image.width // column_width, 1)
    canvas = Image.new(
        "RGB",
        (
            max(image.width, column_width),
            image.height + _LINE_HEIGHT * -(-len(legend_classes) // column_count) + 4,
        ),
        "white",
    )
    canvas.paste(image)
    draw = ImageDraw.Draw(canvas)
    for index, model_class in enumerate(legend_classes):
        x, y = (
            4 + index % column_count * column_width,
            image.height + 4 + index // column_count * _LINE_HEIGHT,
        )
        draw.rectangle((x, y, x + 14, y + 14), model_class.colour)
        draw.text((x + _LINE_HEIGHT, y - 1), model_class.name[:40], "black", _load_font())
    return canvas
