"""GeoJSON, masks and confidence maps keep the coordinates of a GeoTIFF."""

import json
import sys

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio import Affine, features, warp
from rasterio.control import GroundControlPoint

from orchestrator import api
from tests.prediction_support import CLASSES, MODEL, build_masks, write_masks, write_photo

NORTH_UP = Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)
ROTATED = NORTH_UP @ Affine.rotation(30) @ Affine.shear(10)
CUSTOM_CRS = "+proj=laea +lat_0=41 +lon_0=7 +x_0=400000 +y_0=3900000 +ellps=GRS80"
CONTROL_POINTS = [GroundControlPoint(y, x, *ROTATED @ (x, y)) for x in (0, 37) for y in (0, 23)]
PROFILES = {
    "north_up": {"crs": "EPSG:32633", "transform": NORTH_UP},
    "south_up": {"crs": "EPSG:32633", "transform": NORTH_UP @ Affine.scale(1, -1)},
    "rotated_custom_crs": {"crs": CUSTOM_CRS, "transform": ROTATED},
    "pixel_is_point": {"crs": "EPSG:32633", "transform": ROTATED, "area_or_point": "Point"},
    "control_points": {"crs": "EPSG:32633", "gcps": CONTROL_POINTS},
    "geographic": {"crs": "EPSG:4326", "transform": Affine(1e-5, 0, -70, 0, -1e-5, -30)},
    "antimeridian": {"crs": "EPSG:32660", "transform": Affine(10, 0, 833_800, 0, -10, 2000)},
    "big_endian": {"crs": CUSTOM_CRS, "transform": NORTH_UP, "ENDIANNESS": "BIG"},
}


@pytest.fixture(scope="module")
def model():
    return api.Model.load(MODEL)


def write_geotiff(file, shape=(23, 37), area_or_point="Area", **profile):
    with rasterio.open(file, "w", "GTiff", shape[1], shape[0], 3, dtype="uint8", **profile) as dataset:
        dataset.update_tags(AREA_OR_POINT=area_or_point)
        dataset.write(np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8))
    return file


def write_tagged_tiff(file, shape, raster_type=1, orientation=1):
    """Writes a GeoTIFF without GDAL: Web Mercator, 1 km pixels, and a tie point at (1000 km, 5000 km)."""
    geo_keys = [1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, raster_type, 3072, 0, 1, 3857]
    tags = [
        (274, "H", 1, orientation),
        (33550, "d", 3, [1000, 1000, 0]),
        (33922, "d", 6, [0, 0, 0, 1e6, 5e6, 0]),
        (34735, "H", 16, geo_keys),
    ]
    tifffile.imwrite(file, np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8), extratags=tags)
    return file


def rasterize_features(file, shape, crs=None, transform=None):
    regions = [
        (
            warp.transform_geom("EPSG:4326", crs, feature["geometry"]) if crs else feature["geometry"],
            feature["properties"]["value"],
        )
        for feature in json.loads(file.read_bytes())["features"]
    ]
    return features.rasterize(regions, shape, transform=transform or Affine.identity(), dtype="uint8")


def list_polygons(feature):
    geometry = feature["geometry"]
    return [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_geojson_follows_rfc_7946_and_rasterizes_to_the_mask(tmp_path, profile):
    photo = write_geotiff(tmp_path / "a.tif", **profile)
    for mask_name in ("touching_rings", "dense_noise"):
        (file,) = write_masks("geojson", tmp_path / "out", {photo: (expected := build_masks()[mask_name])})
        actual = rasterize_features(file, expected.shape, profile["crs"], profile.get("transform", ROTATED))
        np.testing.assert_array_equal(actual, expected)
        document = json.loads(file.read_bytes())
        assert "crs" not in document
        for rings in (rings for feature in document["features"] for rings in list_polygons(feature)):
            for ring_index, ring in enumerate(map(np.array, rings)):
                assert np.abs(ring[:, 0]).max() <= 180
                assert np.ptp(ring[:, 0]) < 1
                is_clockwise = np.trapezoid(ring[:, 1] - ring[0, 1], ring[:, 0]) > 0
                assert is_clockwise == (ring_index > 0)


@pytest.mark.parametrize(("raster_type", "offset_metres"), [(1, 0), (2, 500)], ids=["area", "point"])
def test_geojson_coordinates_match_the_mercator_formula(tmp_path, raster_type, offset_metres):
    mask = np.zeros((10, 20), np.uint8)
    mask[2:5, 3:9] = 7
    photo = write_tagged_tiff(tmp_path / "a.tif", mask.shape, raster_type)
    (feature,) = json.loads(write_masks("geojson", tmp_path, {photo: mask})[0].read_bytes())["features"]
    x, y = np.array([1_003_000, 1_009_000]) - offset_metres, np.array([4_995_000, 4_998_000]) + offset_metres
    expected = np.degrees([x / 6_378_137, np.arctan(np.sinh(y / 6_378_137))]).T
    (ring,) = np.array(feature["geometry"]["coordinates"])
    np.testing.assert_allclose([ring.min(0), ring.max(0)], expected, rtol=0, atol=1e-9)
    assert feature["properties"] == {"class": CLASSES[1].name, "value": 7, "pixel_count": 18}


def test_long_edges_follow_the_projection(tmp_path):
    """A GeoJSON edge is straight in longitude and latitude, so this tests the midpoints of edges."""
    transform = Affine(100, 0, 300_000, 0, -100, 7_000_000)
    photo = write_geotiff(tmp_path / "a.tif", (2, 3000), crs="EPSG:32633", transform=transform)
    (file,) = write_masks("geojson", tmp_path, {photo: np.full((2, 3000), 7, np.uint8)})
    (ring,) = np.array(json.loads(file.read_bytes())["features"][0]["geometry"]["coordinates"])
    _, northings = warp.transform("EPSG:4326", "EPSG:32633", *((ring[1:] + ring[:-1]) / 2).T)
    assert set(np.round((7_000_000 - np.array(northings)) / 100, 1)) == {0, 1, 2}


def test_longitudes_above_180_are_wrapped(tmp_path):
    photo = write_geotiff(tmp_path / "a.tif", crs="EPSG:4326", transform=Affine(1, 0, 200, 0, -1, 30))
    (file,) = write_masks("geojson", tmp_path, {photo: build_masks()["full"]})
    assert features.bounds(json.loads(file.read_bytes())["features"][0]) == (-160, 7, -123, 30)


def test_geojson_of_a_plain_photo_has_pixel_coordinates(tmp_path):
    for name, expected in build_masks().items():
        photo = write_photo(tmp_path / f"{name}.tif", expected.shape)
        (file,) = write_masks("geojson", tmp_path, {photo: expected})
        np.testing.assert_array_equal(rasterize_features(file, expected.shape), expected)
        document = json.loads(file.read_bytes())
        assert sum(each["properties"]["pixel_count"] for each in document["features"]) == (expected > 0).sum()
        assert not rasterio.CRS.from_user_input(document["crs"]["properties"]["name"]).is_geographic


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_mask_and_confidence_map_have_the_georeferencing_of_the_photo(tmp_path, model, profile):
    def describe_georeferencing(dataset):
        control_points = [(point.row, point.col, point.x, point.y) for point in dataset.gcps[0]]
        return dataset.shape, dataset.crs, dataset.transform, control_points, dataset.gcps[1]

    photo = write_geotiff(tmp_path / "a.tif", **profile)
    masks, problems = api.predict(model, photo, tmp_path / "out", confidence=True)
    assert not problems
    for name in ("a.confidence.tif", "a.mask.tif"):
        with rasterio.open(photo) as expected, rasterio.open(tmp_path / "out" / name) as actual:
            assert describe_georeferencing(actual) == describe_georeferencing(expected)
    with rasterio.open(tmp_path / "out/a.mask.tif") as dataset:
        np.testing.assert_array_equal(dataset.read(1), Image.open(masks[photo]))
        assert dataset.colormap(1)[1][:3] == (0x62, 0x84, 0xD9)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_georeferenced_outputs_align_with_the_stored_pixels(tmp_path, orientation):
    photo = write_tagged_tiff(tmp_path / "a.tif", (23, 37), orientation=orientation)
    upright_mask = np.where(np.asarray(Image.open(photo))[..., 0] > 127, 7, 0).astype(np.uint8)
    write_masks("png", tmp_path / "out", {photo: upright_mask})
    (file,) = write_masks("geojson", tmp_path / "out", {photo: upright_mask})
    with rasterio.open(photo) as dataset, rasterio.open(tmp_path / "out/a.mask.tif") as mask_dataset:
        expected = np.where(dataset.read(1) > 127, 7, 0)
        np.testing.assert_array_equal(mask_dataset.read(1), expected)
        actual = rasterize_features(file, expected.shape, dataset.crs, dataset.transform)
    np.testing.assert_array_equal(actual, expected)


def test_georeferenced_outputs_are_not_read_as_photos(tmp_path, model):
    photo = write_geotiff(tmp_path / "a.tif", **PROFILES["north_up"])
    for _ in range(2):
        assert api.predict(model, tmp_path, tmp_path, confidence=True) == ({photo: tmp_path / "a.png"}, [])


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        ({"transform": NORTH_UP}, "no geographic or projected CRS"),
        ({"crs": "EPSG:32633", "gcps": CONTROL_POINTS[:2]}, "nor 3 ground control points"),
        ({"crs": "EPSG:4326", "transform": NORTH_UP}, "outside the valid range"),
    ],
)
def test_invalid_georeferencing_fails_only_its_photo(tmp_path, model, profile, cause):
    photos = [write_geotiff(tmp_path / "a.tif", **profile), write_photo(tmp_path / "b.png", (20, 20))]
    masks, (problem,) = api.predict(model, photos, tmp_path / "out", format="geojson")
    assert f"{photos[0]} cannot be converted to WGS 84" in problem
    assert cause in problem
    assert list(masks) == photos[1:]


def test_tie_point_of_an_invalid_type_does_not_prevent_a_mask(tmp_path, model):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((9, 9, 3), np.uint8), extratags=[(33922, "B", 4, b"abcd")])
    assert not api.predict(model, tmp_path / "a.tif", tmp_path / "out").problems


def test_only_geojson_needs_rasterio(tmp_path, model, monkeypatch):
    photo = write_tagged_tiff(tmp_path / "a.tif", (20, 20))
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(api.InputError, match=r"Install popseg\[geo\]"):
        api.predict(model, photo, tmp_path / "out", format="geojson")
    assert not api.predict(model, photo, tmp_path / "out").problems
    assert (tmp_path / "out/a.mask.tif").exists()
