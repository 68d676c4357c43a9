"""ADE20K's 150-class scene parsing benchmark. It has no background class and no folds."""

from pathlib import Path

from popseg_datasets.source import Archive, DatasetSpec, Listing, ProgressCallback, Sample, find_directory

CLASSES = (
    "wall", "building", "sky", "floor", "tree", "ceiling", "road", "bed", "windowpane", "grass", "cabinet",
    "sidewalk", "person", "earth", "door", "table", "mountain", "plant", "curtain", "chair", "car", "water",
    "painting", "sofa", "shelf", "house", "sea", "mirror", "rug", "field", "armchair", "seat", "fence",
    "desk", "rock", "wardrobe", "lamp", "bathtub", "railing", "cushion", "base", "box", "column",
    "signboard", "chest of drawers", "counter", "sand", "sink", "skyscraper", "fireplace", "refrigerator",
    "grandstand", "path", "stairs", "runway", "case", "pool table", "pillow", "screen door", "stairway",
    "river", "bridge", "bookcase", "blind", "coffee table", "toilet", "flower", "book", "hill", "bench",
    "countertop", "stove", "palm", "kitchen island", "computer", "swivel chair", "boat", "bar",
    "arcade machine", "hovel", "bus", "towel", "light", "truck", "tower", "chandelier", "awning",
    "streetlight", "booth", "television", "airplane", "dirt track", "apparel", "pole", "land", "bannister",
    "escalator", "ottoman", "bottle", "buffet", "poster", "stage", "van", "ship", "fountain",
    "conveyer belt", "canopy", "washer", "plaything", "swimming pool", "stool", "barrel", "basket",
    "waterfall", "tent", "bag", "minibike", "cradle", "oven", "ball", "food", "step", "tank", "trade name",
    "microwave", "pot", "animal", "bicycle", "lake", "dishwasher", "screen", "blanket", "sculpture", "hood",
    "sconce", "vase", "traffic light", "tray", "ashcan", "fan", "pier", "crt screen", "plate", "monitor",
    "bulletin board", "shower", "radiator", "glass", "clock", "flag",
)  # fmt: skip

_BENCHMARK_SIZES = (20_210, 2_000)


def list_samples(root: Path, mask_cache_directory: Path, progress: ProgressCallback) -> Listing:
    dataset_directory = find_directory(
        root, ["ADEChallengeData2016", "."], "images/training", "ADEChallengeData2016"
    )
    train, val = (
        [
            Sample(
                image_file.stem,
                str(image_file),
                f"{dataset_directory}/annotations/{split}/{image_file.stem}.png",
            )
            for image_file in sorted((dataset_directory / "images" / split).glob("[!.]*.jpg"))
        ]
        for split in ("training", "validation")
    )
    return Listing(train, val, benchmark=(len(train), len(val)) == _BENCHMARK_SIZES)


DATASET_SPEC = DatasetSpec(
    name="ade20k",
    title="ADE20K",
    classes=CLASSES,
    folds=(),
    sizes=_BENCHMARK_SIZES,
    list_samples=list_samples,
    archives=(
        Archive(
            "http://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip",
            970_000_000,
            "sha1:219e1696abb36c8ba3a3afe7fb2f4b4606a897c7",
        ),
    ),
    first_value=1,
)
