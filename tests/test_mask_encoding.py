"""Tests that one interpretation of mask values is inferred for a whole dataset."""

from functools import partial

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageOps

from orchestrator import api
from popseg_datasets.custom.masks import list_mask_values
from popseg_datasets.custom.schema import COLOUR_OFFSET
from tests.raster_support import (
    BINARY,
    LABELS,
    ONE_CLASS,
    THREE_CLASSES,
    assert_labels,
    generate_photo,
    open_index,
    save_array,
    save_palette,
    write_dataset,
)

COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 200, 7]], np.uint8)
COLOUR_CLASSES = 'classes: {"#800000": road, "#00c807": car}'


def save_tiff(array, stem, **options):
    tifffile.imwrite(f"{stem}.tif", array, **options)


def save_optimized(values, stem, colours=None):
    """Saves `values` as a PNG optimizer does: with only the palette entries in use, in descending order."""
    used = np.unique(values)[::-1]
    entries = np.stack([used] * 3, 1) if colours is None else colours[used]
    save_palette((values[..., None] == used).argmax(2), stem, entries)


def save_plain_netpbm(labels, stem):
    header = f"P5 {labels.shape[1]} {labels.shape[0]} 2\n".encode()
    stem.with_suffix(".pgm").write_bytes(header + labels.tobytes())


MASK_FORMATS = {
    **{
        extension: (THREE_CLASSES, partial(save_array, extension=extension))
        for extension in (".png", ".bmp", ".gif", ".tif", ".pgm", ".tga", ".jp2")
    },
    **{
        dtype: (THREE_CLASSES, lambda labels, stem, dtype=dtype: save_tiff(labels.astype(dtype), stem))
        for dtype in ("int8", "uint16", "int16", "int32", "int64", "float32", "float64")
    },
    "lossless-webp": (THREE_CLASSES, partial(save_array, extension=".webp", lossless=True)),
    "netpbm-maximum-2": (THREE_CLASSES, save_plain_netpbm),
    "lzw": (THREE_CLASSES, partial(save_tiff, compression="lzw")),
    "png-16": (THREE_CLASSES, lambda labels, stem: save_array(labels.astype(np.uint16), stem)),
    "grey-rgb": (THREE_CLASSES, lambda labels, stem: save_array(np.dstack([labels] * 3), stem)),
    "palette": (THREE_CLASSES, partial(save_palette, colours=COLOURS)),
    "palette-tiff": (THREE_CLASSES, partial(save_palette, colours=COLOURS, extension=".tif")),
    "visible-grey-palette": (THREE_CLASSES, partial(save_palette, colours=[[0] * 3, [128] * 3, [255] * 3])),
    "optimized-grey": (THREE_CLASSES, save_optimized),
    "optimized-colour": (COLOUR_CLASSES, partial(save_optimized, colours=COLOURS)),
    "rgb": (COLOUR_CLASSES, lambda labels, stem: save_array(COLOURS[labels], stem)),
    "white-is-zero": (THREE_CLASSES, lambda labels, stem: save_tiff(~labels, stem, photometric="miniswhite")),
    "white-is-zero-indices": (THREE_CLASSES, partial(save_tiff, photometric="miniswhite")),
    "negative": (
        "classes: {-1: road, -2: car}",
        lambda labels, stem: save_tiff(-labels.astype(np.int16), stem),
    ),
}


@pytest.mark.parametrize("mask_format", MASK_FORMATS)
@given(
    st.lists(
        arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 2)),
        max_size=2,
    )
)
def test_every_mask_format_decodes_to_the_same_labels(tmp_path_factory, mask_format, random_masks):
    header, save_mask = MASK_FORMATS[mask_format]
    expected = [LABELS, *random_masks]
    split = open_index(
        write_dataset(tmp_path_factory.mktemp("masks"), header, expected, save_mask=save_mask)
    ).train
    assert [split.read_labels(i).tolist() for i in range(len(split))] == [mask.tolist() for mask in expected]


@pytest.mark.parametrize(
    ("save_mask", "class_value"),
    [
        (save_array, 1),
        (lambda mask, stem: save_array(mask * 255, stem), 255),
        (lambda mask, stem: save_array(mask.astype(np.uint16) * 65535, stem), 65535),
        (lambda mask, stem: save_array(mask > 0, stem), 255),
        (lambda mask, stem: save_tiff(mask > 0, stem), 255),
        (lambda mask, stem: save_tiff(mask == 0, stem, photometric="miniswhite", metadata=None), 255),
        (lambda mask, stem: save_palette(mask == 0, stem, [[255] * 3, [0] * 3]), 255),
        (lambda mask, stem: save_array(np.dstack([0 * mask] * 3 + [255 * mask]), stem), 255),
        (lambda mask, stem: save_array(mask * 255, stem, ".jpg", quality=80), 255),
    ],
)
def test_binary_masks_keep_their_polarity_and_value(tmp_path, save_mask, class_value):
    expected = [BINARY, 0 * BINARY, 0 * BINARY + 1]
    file = write_dataset(tmp_path, ONE_CLASS, expected, save_mask=save_mask)
    assert_labels(file, expected)
    assert open_index(file).mask_values == [0, class_value]


def test_255_is_void_in_a_mask_without_the_class(tmp_path):
    expected = [np.where(LABELS == 2, np.uint8(255), mask) for mask in (BINARY, 0 * BINARY)]
    file = write_dataset(tmp_path, ONE_CLASS, expected)
    assert_labels(file, expected)
    assert "Mask values: 0 is background, 1 is road, 255 is ignored." in api.check(file).notes


def test_masks_with_either_1_or_255_are_ambiguous_until_declared(tmp_path):
    masks = [BINARY, BINARY * 255]
    with pytest.raises(api.DataError, match="255 may be void or road"):
        open_index(write_dataset(tmp_path, ONE_CLASS, masks))
    assert_labels(write_dataset(tmp_path, "classes: {1: road, 255: road}", masks), [BINARY, BINARY])
    assert_labels(write_dataset(tmp_path, ONE_CLASS + "\nignore: 255", masks), masks)


def test_colour_palettes_in_different_orders_need_classes_by_colour(tmp_path):
    save_mask = partial(save_optimized, colours=COLOURS)
    with pytest.raises(api.DataError, match="one colour with different palette indices"):
        open_index(write_dataset(tmp_path, THREE_CLASSES, [LABELS, BINARY], save_mask=save_mask))
    assert list_mask_values(sorted(tmp_path.glob("train/masks/*")))[1] == {
        COLOUR_OFFSET,
        COLOUR_OFFSET + 0x800000,
    }


def test_a_negative_value_can_be_ignored(tmp_path):
    mask = np.where(LABELS == 2, -100, LABELS.astype(np.int32))
    file = write_dataset(tmp_path, ONE_CLASS + "\nignore: -100", [mask], save_mask=save_tiff)
    assert_labels(file, [np.where(LABELS == 2, 255, LABELS)])


def test_instance_ids_are_one_class_if_declared(tmp_path):
    mask = np.array([0, 255, 70_000], np.int32)[LABELS]
    with pytest.raises(api.DataError, match="write instances: true"):
        open_index(write_dataset(tmp_path, ONE_CLASS, [mask], save_mask=save_tiff))
    file = write_dataset(tmp_path, ONE_CLASS + "\ninstances: true", [mask], save_mask=save_tiff)
    assert_labels(file, [LABELS > 0])


@pytest.mark.parametrize(
    ("header", "save_mask", "message"),
    [
        (THREE_CLASSES, partial(save_array, extension=".webp", quality=80), "lossy compression"),
        (ONE_CLASS, partial(save_array, extension=".jpg"), "lossy compression"),
        (ONE_CLASS, lambda mask, stem: save_array(mask * 120, stem, ".jpg"), "lossy compression"),
        (THREE_CLASSES, lambda mask, stem: save_tiff(mask / 3, stem), "not integers"),
        (THREE_CLASSES, lambda mask, stem: save_tiff(np.stack([mask] * 5), stem), "5 bands in 5 page"),
    ],
)
def test_invalid_masks_are_reported_in_one_message(tmp_path, header, save_mask, message):
    (problem,) = api.check(write_dataset(tmp_path, header, [LABELS] * 3, save_mask=save_mask)).problems
    assert message in problem
    assert problem.endswith("2 more have this problem: train/1, train/2.")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mask_is_tagged", [False, True])
def test_tiff_orientation_is_applied_once(tmp_path, orientation, mask_is_tagged):
    def save_tagged(array, stem):
        save_tiff(array, stem, extratags=[(274, "H", 1, orientation)])

    def apply_exif_orientation(array):
        image = Image.fromarray(array)
        image.getexif()[274] = orientation
        return np.asarray(ImageOps.exif_transpose(image))

    save_mask = (
        save_tagged if mask_is_tagged else lambda mask, stem: save_array(apply_exif_orientation(mask), stem)
    )
    file = write_dataset(tmp_path, THREE_CLASSES, [LABELS], save_photo=save_tagged, save_mask=save_mask)
    pixels, labels = open_index(file).train.read_sample(0)
    np.testing.assert_array_equal(pixels, apply_exif_orientation(generate_photo(0)))
    np.testing.assert_array_equal(labels, apply_exif_orientation(LABELS))
