"""Tests that images of any bit depth, band count and format convert to 8-bit RGB with one scaling."""

import hashlib
import struct

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from orchestrator import api
from popseg_datasets.loading import list_image_files, read_image
from popseg_datasets.source import PixelScaling
from tests.raster_support import LABELS, THREE_CLASSES, generate_photo, open_index, save_array, write_dataset


def write_tiff_dataset(root, convert_image, header=THREE_CLASSES, **options):
    def save_photo(image, stem):
        tifffile.imwrite(f"{stem}.tif", convert_image(image), **options)

    return write_dataset(root, header, [LABELS] * 2, save_photo=save_photo)


@pytest.mark.parametrize(
    ("dtype", "factor", "offset"),
    [
        ("uint16", 1, 0), ("uint16", 4, 0), ("uint16", 16, 0), ("uint16", 257, 0), ("uint16", 2, 30_000),
        ("int16", 8, -1024), ("int32", 1000, 0),
        ("float32", 1 / 255, 0), ("float32", 1, 0), ("float64", 0.01, -1),
    ],
)  # fmt: skip
@pytest.mark.parametrize("channels", [slice(3), 0])
def test_high_bit_depth_images_scale_to_the_8_bit_values(tmp_path, dtype, factor, offset, channels):
    file = write_tiff_dataset(
        tmp_path, lambda image: (image[..., channels] * float(factor) + offset).astype(dtype)
    )
    actual, expected = (
        open_index(file).train.read_sample(1)[0],
        np.atleast_3d(generate_photo(1)[..., channels]),
    )
    assert (actual.dtype, actual.shape) == (np.uint8, (*LABELS.shape, 3))
    assert np.abs(actual.astype(int) - expected).max() <= (7 if dtype == "int32" else 1)


@pytest.mark.parametrize("extension", [".png", ".ppm", ".tif"])
def test_16_bit_colour_keeps_its_low_bits(tmp_path, extension):
    def save_photo(image, stem):
        cv2.imwrite(f"{stem}{extension}", image[..., ::-1].astype(np.uint16))

    file = write_dataset(tmp_path, THREE_CLASSES, [LABELS], save_photo=save_photo)
    np.testing.assert_array_equal(open_index(file).train.read_sample(0)[0], generate_photo(0))


@pytest.mark.parametrize(("dtype", "factor"), [(np.uint8, 1), (np.uint16, 257)])
def test_white_is_zero_is_not_inverted(tmp_path, dtype, factor):
    file = write_tiff_dataset(
        tmp_path, lambda image: ~(image[..., 0].astype(dtype) * factor), photometric="miniswhite"
    )
    np.testing.assert_array_equal(open_index(file).train.read_sample(0)[0][..., 1], generate_photo(0)[..., 0])


def test_one_range_is_fitted_to_the_training_images_only(tmp_path):
    factors = iter([16, 4, 64])

    def save_photo(image, stem):
        tifffile.imwrite(f"{stem}.tif", image.astype(np.uint16) * next(factors))

    file = write_dataset(tmp_path, THREE_CLASSES, [LABELS] * 2, val_masks=[LABELS], save_photo=save_photo)
    index = open_index(file)
    assert index.train.scaling == index.val.scaling == PixelScaling(value_range=(0, 4095))
    assert index.train.read_sample(1)[0].max() == 64
    assert any("from 0 (black) to 4095 (white)" in note for note in api.check(file).notes)


@pytest.mark.parametrize("no_data", [np.nan, -9999])
def test_no_data_samples_are_black_and_do_not_decide_the_range(tmp_path, no_data):
    def convert_image(image):
        return np.where(LABELS == 1, no_data, image[..., 0] / 255).astype(np.float32)

    file = write_tiff_dataset(tmp_path, convert_image, extratags=[(42113, "s", 0, str(no_data))])
    expected = generate_photo(0)[..., 0] * (LABELS != 1)
    np.testing.assert_array_equal(open_index(file).train.read_sample(0)[0][..., 0], expected)


def test_mixed_float_and_integer_images_are_rejected(tmp_path):
    file = write_tiff_dataset(tmp_path, lambda image: image.astype(np.uint16) * 16)
    tifffile.imwrite(tmp_path / "train/images/1.tif", generate_photo(1)[..., 0] / 255)
    with pytest.raises(api.DataError, match=r"1\.tif holds floats"):
        open_index(file)


@pytest.mark.parametrize(
    ("band_count", "options", "message"),
    [
        (4, {"photometric": "rgb"}, "has 4 bands of uint8,"),
        (8, {"photometric": "minisblack", "planarconfig": "contig"}, "has 8 bands of uint8,"),
        (5, {"photometric": "minisblack", "planarconfig": "separate"}, "has 5 bands of uint8,"),
        (5, {"photometric": "minisblack"}, "has 5 bands of uint8 in 5 pages"),
    ],
)
def test_extra_bands_and_pages_must_be_selected(tmp_path, band_count, options, message):
    def convert_image(image):
        stack = np.dstack([image, ~image, image // 2])[..., :band_count]
        return np.moveaxis(stack, 2, 0) if band_count == 5 else stack

    with pytest.raises(api.DataError, match=message):
        open_index(write_tiff_dataset(tmp_path, convert_image, **options))
    first, second = (
        open_index(
            write_tiff_dataset(tmp_path, convert_image, f"{THREE_CLASSES}\nbands: {bands}", **options)
        ).train
        for bands in ([1], [4, 3, 2])
    )
    image = generate_photo(0)
    np.testing.assert_array_equal(
        second.read_sample(0)[0], np.dstack([~image[..., 0], image[..., 2], image[..., 1]])
    )
    assert first.fingerprint != second.fingerprint
    with pytest.raises(api.DataError, match="selects band 9"):
        open_index(write_tiff_dataset(tmp_path, convert_image, f"{THREE_CLASSES}\nbands: [9]", **options))


def test_alpha_band_and_thumbnail_are_ignored(tmp_path):
    image = generate_photo(0)
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(np.dstack([image, 255 * (LABELS != 1).astype(np.uint8)]), photometric="rgb")
        writer.write(image[::4, ::4], subfiletype=1)
    np.testing.assert_array_equal(read_image(str(tmp_path / "a.tif")), image)


def test_the_digest_of_an_8_bit_sample_is_of_its_file_and_labels(tmp_path):
    split = open_index(write_dataset(tmp_path, THREE_CLASSES, [LABELS])).train
    expected = hashlib.sha256((tmp_path / "train/images/0.png").read_bytes() + LABELS.tobytes()).digest()
    assert split.digests.tolist() == [int.from_bytes(expected[:8])]


@pytest.mark.parametrize("extension", [".ppm", ".jp2", ".tga", ".qoi", ".pcx"])
def test_less_common_formats_are_listed_and_read(tmp_path, extension):
    save_array(generate_photo(0), tmp_path / "a", extension)
    (file,) = list_image_files(tmp_path)
    np.testing.assert_array_equal(read_image(str(file)), generate_photo(0))


def test_heif_and_animations_raise_specific_errors(tmp_path):
    (tmp_path / "a.heif").write_bytes(b"\0\0\0\x18ftypheic")
    frames = [Image.fromarray(generate_photo(seed)) for seed in range(2)]
    frames[0].save(tmp_path / "b.gif", save_all=True, append_images=frames[1:])
    for file, message in zip(list_image_files(tmp_path), ["HEIF is not supported", "2 frames"], strict=True):
        with pytest.raises(api.DataError, match=message):
            read_image(str(file))


def test_linked_directories_are_listed_without_cycles(tmp_path):
    for name in ("images", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").touch()
    (tmp_path / "images/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "images")
    (tmp_path / "images/parent").symlink_to(tmp_path)
    assert list_image_files(tmp_path / "images") == [
        tmp_path / "images/a.png",
        tmp_path / "images/linked/a.png",
    ]


@pytest.mark.parametrize(
    ("orientation_entry", "expected_shape"),
    [
        (struct.pack("<HHIHH", 274, 3, 1, 6, 0), (32, 24, 3)),
        (struct.pack("<HHI4s", 274, 2, 2, b"6"), (32, 24, 3)),
        (struct.pack("<HHI4s", 274, 7, 1, b"\6"), (32, 24, 3)),
        (struct.pack("<HHIHH", 274, 3, 1, 99, 0), (24, 32, 3)),
    ],
)
def test_mistyped_exif_tags_do_not_prevent_rotation(tmp_path, orientation_entry, expected_shape):
    text_resolution = struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation_entry + text_resolution + bytes(4)
    save_array(generate_photo(0), tmp_path / "a", ".jpg", exif=exif)
    assert read_image(str(tmp_path / "a.jpg"), upright=True).shape == expected_shape
