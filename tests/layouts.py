"""Writers of one data set in every layout that popseg discovers.

A scene is a list of boxes (class index, left, top, right, bottom). Class indices count from 1 in `NAMES`.
"""

import json
import zlib
from functools import partial

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from orchestrator.api.data import ignore_progress, open_dataset

NAMES = ("background", "road", "car")
CLASS_FILE = ("classes.txt", "\n".join(NAMES))
WIDTH, HEIGHT = 40, 32
SCENE = [(2, 8, 8, 14, 12), (1, 2, 4, 30, 20)]
"""A small region, followed by a large region that contains it."""
COLOURS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 64)], np.uint8)


def draw_scene(scene):
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for index, left, top, right, bottom in sorted(
        scene, key=lambda box: (-(box[3] - box[1]) * (box[4] - box[2]), box[0])
    ):
        labels[top:bottom, left:right] = index
    return labels


def write_file(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray | Image.Image):
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(file)
    else:
        file.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return file


def write_photo(file):
    generator = np.random.default_rng(zlib.crc32(file.name.encode()))
    write_file(file, generator.integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8))


def list_corners(box):
    _, left, top, right, bottom = box
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def encode_polygon(box):
    return [np.ravel(list_corners(box)).tolist()]


def encode_run_lengths(box):
    run_lengths = coco_mask.encode(np.asfortranarray(draw_scene([box]) > 0))
    return {"size": run_lengths["size"], "counts": run_lengths["counts"].decode()}


def build_coco(scenes, prefix="", encode=encode_polygon):
    """As in Roboflow's files, category 0 is the project's name and has no region."""
    return {
        "categories": [{"id": i, "name": name} for i, name in enumerate(["project", *NAMES[1:]])],
        "images": [
            {"id": i, "file_name": f"{prefix}{name}.jpg", "width": WIDTH, "height": HEIGHT}
            for i, name in enumerate(scenes)
        ],
        "annotations": [
            {"image_id": i, "category_id": box[0], "segmentation": encode(box)}
            for i, scene in enumerate(scenes.values())
            for box in scene
        ],
    }


def write_coco(root, splits, images, annotations, prefix="", encode=encode_polygon):
    for split, scenes in splits.items():
        for name in scenes:
            write_photo(root / images.format(split=split) / f"{name}.jpg")
        write_file(root / annotations.format(split=split), build_coco(scenes, prefix, encode))


def write_labelme(root, splits, images="{split}", labels="{split}"):
    for split, scenes in splits.items():
        for name, scene in scenes.items():
            write_photo(root / images.format(split=split) / f"{name}.jpg")
            shapes = [{"label": NAMES[box[0]], "points": list_corners(box)} for box in scene]
            document = {
                "shapes": shapes,
                "imagePath": "..\\old.jpg",
                "imageWidth": WIDTH,
                "imageHeight": HEIGHT,
            }
            write_file(root / labels.format(split=split) / f"{name}.json", document)


def write_yolo(root, splits, images, labels, class_file="data.yaml"):
    config = "path: ../elsewhere\ntrain: ../train/images\ntest: test/images\nnames: [road, car, unused]\n"
    write_file(root / class_file, config if class_file == "data.yaml" else "road\r\ncar\r\n")
    for split, scenes in splits.items():
        for name, scene in scenes.items():
            write_photo(root / images.format(split=split) / f"{name}.jpg")
            points = [np.ravel(np.divide(list_corners(box), (WIDTH, HEIGHT))) for box in scene]
            lines = [
                f"{box[0] - 1} {' '.join(map(str, row))}\n" for box, row in zip(scene, points, strict=True)
            ]
            write_file(root / labels.format(split=split) / f"{name}.txt", "".join(lines))


def convert_to_palette(labels):
    image = Image.fromarray(labels)
    image.putpalette(COLOURS.tobytes())
    return image


def write_masks(root, splits, image_path, mask_path, class_file=CLASS_FILE, convert=np.asarray):
    if class_file:
        write_file(root / class_file[0], class_file[1])
    for split, scenes in splits.items():
        for name, scene in scenes.items():
            write_photo(root / image_path.format(split=split, name=name))
            write_file(root / mask_path.format(split=split, name=name), convert(draw_scene(scene)))


def write_voc_tree(root, splits):
    labelmap = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nroad:128,0,0::\ncar:0,128,64::\n"
    for directory, convert in (("Class", COLOURS.__getitem__), ("Object", np.ones_like)):
        mask_path = f"Segmentation{directory}/{{name}}.png"
        write_masks(root, splits, "JPEGImages/{name}.jpg", mask_path, ("labelmap.txt", labelmap), convert)
    write_photo(root / "JPEGImages/for_detection_only.jpg")
    for split, scenes in splits.items():
        write_file(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(scenes))


LAYOUTS = {
    "roboflow-coco": partial(write_coco, images="{split}", annotations="{split}/_annotations.coco.json"),
    "cvat-coco": partial(
        write_coco,
        images="export/images/{split}",
        annotations="export/annotations/instances_{split}.json",
        encode=encode_run_lengths,
    ),
    "label-studio-coco": partial(
        write_coco, images="{split}/images", annotations="{split}/result.json", prefix="/data/upload/1/"
    ),
    "coco-2017": partial(
        write_coco, images="{split}2017", annotations="annotations/instances_{split}2017.json"
    ),
    "labelme": write_labelme,
    "labelme-apart": partial(write_labelme, images="images/{split}", labels="json/{split}"),
    "roboflow-yolo": partial(write_yolo, images="{split}/images", labels="{split}/labels"),
    "ultralytics-yolo": partial(write_yolo, images="images/{split}", labels="labels/{split}"),
    "yolo-beside": partial(write_yolo, images="{split}", labels="{split}", class_file="train/classes.txt"),
    "voc": write_voc_tree,
    "kind-first": partial(
        write_masks, image_path="images/{split}/{name}.jpg", mask_path="masks/{split}/{name}.png"
    ),
    "split-first": partial(
        write_masks, image_path="{split}/Images/{name}.jpg", mask_path="{split}/GT/{name}_gt.png"
    ),
    "mmsegmentation": partial(
        write_masks,
        image_path="img_dir/{split}/{name}_sat.jpg",
        mask_path="ann_dir/{split}/{name}_manual1.png",
        convert=convert_to_palette,
    ),
    "segnet": partial(write_masks, image_path="{split}/{name}.png", mask_path="{split}annot/{name}.png"),
    "colour-table": partial(
        write_masks,
        image_path="{split}/{name}.png",
        mask_path="{split}_labels/{name}_L.png",
        class_file=("class_dict.csv", "name,r,g,b\nroad,128,0,0\ncar,0,128,64\n"),
        convert=COLOURS.__getitem__,
    ),
    "prefixes": partial(
        write_masks, image_path="{split}_images/img_{name}.jpg", mask_path="{split}_masks/mask_{name}.png"
    ),
    "roboflow-masks": partial(
        write_masks,
        image_path="{split}/{name}.jpg",
        mask_path="{split}/{name}_mask.png",
        class_file=("train/_classes.csv", "Pixel Value, Class\n0, background\n1, road\n2, car\n"),
    ),
    "same-stem": partial(write_masks, image_path="{split}/{name}.jpg", mask_path="{split}/{name}.png"),
    "masks-inside": partial(
        write_masks, image_path="{split}/{name}.jpg", mask_path="{split}/masks/{name}.jpg.png"
    ),
}


def read_labels(dataset, **options):
    """Returns each split's labels in the order of the sample names, as indices in `NAMES`."""
    dataset_spec, index = open_dataset(dataset, None, ignore_progress, **options)
    table = np.full(256, 255, np.uint8)
    table[: len(dataset_spec.classes)] = [NAMES.index(name) for name in dataset_spec.classes]
    return {
        name: [
            table[split.read_sample(image_index)[1]].tolist()
            for image_index in sorted(
                range(len(split)), key=lambda image_index: split.samples[image_index].name
            )
        ]
        for name, split in (("train", index.train), ("val", index.val))
    }
