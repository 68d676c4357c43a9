"""Tests standalone models: training, adapting, saving, predicting, importing and exporting."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks import literal
from orchestrator import api
from orchestrator.errors import InputError
from orchestrator.evaluation.predict import _plan_tiles
from popseg_datasets.builtin import shapes
from popseg_models.methods.table import METHODS
from popseg_models.ops import upsampling
from tests.support import build_set_options, run_stages, run_verb, write_release_checkpoint, write_voc

TUTORIAL = (Path(__file__).parents[1] / "docs/own-data.md").read_text()
TINY_SETTINGS = ["recipe=shapes", "base.steps=250", "views.size=32"]
NEW_CLASSES = ["car", "pedestrian"]


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


def write_supports(root, name, values, labelled_values):
    """Writes a support set and returns the path of its YAML file.

    Each class in `values` gets the five images with its largest areas. Only `labelled_values` are labelled.
    """
    masks = {file.name: np.asarray(Image.open(file)) for file in sorted((root / "masks/train").iterdir())}
    for subdirectory in ("images", "masks"):
        (root / name / subdirectory).mkdir(parents=True)
    for value in values:
        for file in sorted(masks, key=lambda file: -(masks[file] == value).sum())[:5]:
            shutil.copy(root / "images/train" / file, root / name / "images")
            Image.fromarray(masks[file] * np.isin(masks[file], labelled_values)).save(
                root / name / "masks" / file
            )
    classes = {value: NEW_CLASSES[value - 8] for value in values}
    (root / f"{name}.yaml").write_text(
        f"classes: {classes}\ntrain: {{images: {name}/images, masks: {name}/masks}}"
    )
    return root / f"{name}.yaml"


@pytest.fixture(scope="module")
def street_directory(tmp_path_factory):
    """Runs the tutorial on the shapes dataset, relabelled with its classes (haze as sky).

    Returns the directory that contains the data and the tutorial's outputs.
    """
    root = tmp_path_factory.mktemp("streets")
    shapes.generate_dataset(root)
    values = np.array([0, 8, 11, 1, 2, 3, 4, 5, 6, 9, 11, 7, 10], np.uint8)
    for file in root.glob("masks/*/*.png"):
        Image.fromarray(values[np.asarray(Image.open(file))]).save(file)
    write_supports(root, "supports", [8, 9], labelled_values=[8, 9])
    for name, text in zip(("streets.yaml", "supports.yaml"), find_code_blocks("yaml"), strict=True):
        (root / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for line in "".join(find_code_blocks("sh")).splitlines():
            verb, *arguments = shlex.split(line)[1:]
            run_verb(
                verb,
                *arguments,
                *build_set_options(*TINY_SETTINGS) * (verb == "train"),
                *build_set_options("update.label_stride=1") * (verb == "adapt"),
            )
            if verb == "train":
                original_files = {file: file.read_bytes() for file in (root / "street-model").iterdir()}
        exec(find_code_blocks("python")[0], {})
    assert original_files == {file: file.read_bytes() for file in (root / "street-model").iterdir()}
    return root


def compute_old_class_miou(model, street_directory):
    return api.evaluate(model, street_directory / "streets.yaml", without=NEW_CLASSES).miou


def test_tutorial_adds_classes_and_preserves_old_class_miou(street_directory):
    before, after = (api.Model.load(street_directory / name) for name in ("street-model", "street-model-2"))
    scores = json.loads((street_directory / "scores.json").read_text())
    assert min(scores["iou"][name] for name in NEW_CLASSES) > 50
    assert (
        compute_old_class_miou(after, street_directory)
        > compute_old_class_miou(before, street_directory) - 3
        > 40
    )
    assert api.evaluate(before, street_directory / "streets.yaml").unscored == NEW_CLASSES
    assert (after.classes[8], after.classes[10], after.classes[255]) == ("car", "bicyclist", "background")

    intersection_and_union = np.zeros(2)
    for file in (street_directory / "masks/val").iterdir():
        labels, predicted = (
            np.asarray(Image.open(file)),
            Image.open(street_directory / "predictions" / file.name),
        )
        assert predicted.mode == "P"
        is_predicted = (np.asarray(predicted) == 8) & (labels != 11)
        intersection_and_union += [(is_predicted & (labels == 8)).sum(), (is_predicted | (labels == 8)).sum()]
    assert 100 * intersection_and_union[0] / intersection_and_union[1] == pytest.approx(scores["iou"]["car"])
    assert len(list((street_directory / "predictions").glob("*.overlay.png"))) == 120


def test_onnx_export_predicts_the_same_masks_as_the_model(street_directory):
    session, model = (
        onnxruntime.InferenceSession(street_directory / "street-model.onnx"),
        api.Model.load(street_directory / "street-model-2"),
    )
    values = np.array(
        [each["value"] for each in json.loads(session.get_modelmeta().custom_metadata_map["classes"])]
    )
    for file in sorted((street_directory / "images/val").iterdir())[:5]:
        image = cv2.resize(np.asarray(Image.open(file)), (32, 32))
        (logits,) = session.run(None, {"image": image.transpose(2, 0, 1)[None].astype(np.float32)})
        assert (values[logits[0].argmax(0)] == model.segment(image)).mean() > 0.998


def test_classes_can_be_added_sequentially(street_directory, tmp_path):
    model = before = api.Model.load(street_directory / "street-model")
    for value in (8, 9):
        supports = write_supports(street_directory, f"only-{value}", [value], labelled_values=[value])
        api.adapt(model, supports, settings=["update.label_stride=1"]).save(tmp_path / str(value))
        model = api.Model.load(tmp_path / str(value))
    scores = api.evaluate(model, street_directory / "streets.yaml")
    assert min(scores.iou[name] for name in NEW_CLASSES) > 50
    assert (
        compute_old_class_miou(model, street_directory) > compute_old_class_miou(before, street_directory) - 3
    )
    with pytest.raises(InputError, match="already has every class"):
        api.adapt(model, supports)


def test_a_model_without_a_background_adapts(street_directory):
    file, text = (
        street_directory / "void.yaml",
        find_code_blocks("yaml")[0].replace("8: car, 9: pedestrian, ", ""),
    )
    file.write_text(text.replace("ignore: 11", "ignore: [8, 9, 11]"))
    before = api.train(file, settings=TINY_SETTINGS)
    after = api.adapt(before, street_directory / "supports.yaml", settings=["update.label_stride=1"])
    assert "background" not in after.classes.values()
    assert min(api.evaluate(after, street_directory / "streets.yaml").iou[name] for name in NEW_CLASSES) > 30
    assert (
        compute_old_class_miou(after, street_directory) > compute_old_class_miou(before, street_directory) - 3
    )
    assert 255 not in after.segment(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype=np.uint8))


def test_adapt_without_replay_set_preserves_classes_present_in_supports(street_directory):
    before = replace(api.Model.load(street_directory / "street-model"), replay={})
    after = api.adapt(before, street_directory / "supports.yaml", settings=["update.label_stride=1"])
    label_maps = [
        Image.open(street_directory / "masks/train" / file.name)
        for file in (street_directory / "supports/masks").iterdir()
    ]
    absent_classes = [
        name for value, name in before.classes.items() if value < 11 and value not in np.unique(label_maps)
    ]
    scores = api.evaluate(after, street_directory / "streets.yaml", without=absent_classes)
    assert not after.replay
    assert min(scores.iou[name] for name in NEW_CLASSES) > 30
    assert scores.iou["sky"] > 80


def test_replay_set_preserves_base_classes_of_an_extracted_model(street_directory, tmp_path):
    file = tmp_path / "no-cars.yaml"
    file.write_text(find_code_blocks("yaml")[0].replace("car", "background") + "folds: [[pedestrian]]")
    (root := tmp_path / "data").symlink_to(street_directory)
    run_stages(tmp_path / "run", f"dataset={file}", f"data_root={root}", "shots=5", *TINY_SETTINGS)
    before = api.extract(tmp_path / "run")
    assert set(before.replay["labels"].unique().tolist()) == {*range(len(before.metadata.classes)), 255}
    supports = write_supports(street_directory, "cars", [8], labelled_values=[8])
    with_replay, without_replay = (
        api.adapt(model, supports, settings=["update.label_stride=1"])
        for model in (before, replace(before, replay={}))
    )
    old_iou, new_iou, no_replay_iou = (
        api.evaluate(m, street_directory / "streets.yaml").iou for m in (before, with_replay, without_replay)
    )
    base = [name for name in old_iou if name not in NEW_CLASSES]
    assert (
        max(old_iou[name] - new_iou[name] for name in base)
        < 3
        < max(old_iou[name] - no_replay_iou[name] for name in base)
    )
    assert new_iou["pedestrian"] > no_replay_iou["pedestrian"]
    assert new_iou["car"] > 30

    root.unlink()
    with pytest.raises(InputError, match="--replay 0"):
        api.extract(tmp_path / "run")
    assert not api.extract(tmp_path / "run", replay=0).replay


def test_predict_continues_after_failures_and_preserves_existing_files(street_directory, tmp_path):
    image = Image.open(street_directory / "images/val/val0000.png").resize((90, 60))
    for name in ("a/x.png", "b/x.png", "b/x.JPG", "b/user.png"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "in" / name)
    (exif := Image.Exif())[274] = 6
    image.rotate(90, expand=True).save(tmp_path / "in/a/rotated.png", exif=exif)
    (tmp_path / "in/a/truncated.jpg").write_bytes((tmp_path / "in/b/x.JPG").read_bytes()[:700])
    (output_directory := tmp_path / "in/out/b").mkdir(parents=True)
    (output_directory / "user.png").write_text("user data")
    command = ["predict", street_directory / "street-model-2", tmp_path / "in/a", tmp_path / "in/b", "--out"]
    for _ in range(2):
        output = run_verb(*command, output_directory.parent, status=1)
        assert re.findall(r"Failed: \S+/(\S+) is not", output) == ["truncated.jpg", "user.png"]
    masks = {
        str(file.relative_to(output_directory.parent)) for file in output_directory.parent.rglob("*.png")
    }
    assert masks == {"a/x.png", "a/rotated.png", "b/x.png.png", "b/x.JPG.png", "b/user.png"}
    assert (output_directory / "user.png").read_text() == "user data"
    assert (output_directory.parent / "a/rotated.png").read_bytes() == (
        output_directory.parent / "a/x.png"
    ).read_bytes()
    assert "is a file" in run_verb(*command, output_directory / "user.png", status=2)
    assert "is not popseg's" in run_verb(*command[:3], "--out", tmp_path / "in/a", status=1)


def test_chunked_and_tiled_predictions_match_and_cover_every_pixel(street_directory, monkeypatch):
    model, image = (
        api.Model.load(street_directory / "street-model-2"),
        np.asarray(Image.open(street_directory / "images/val/val0001.png")),
    )
    expected = model.segment(image)
    monkeypatch.setattr(upsampling, "_CPU_MAX_LOGITS", 1000)
    assert (model.segment(image) == expected).all()
    mosaic = model.segment(np.tile(image, (3, 2, 1)), tile=64)
    assert (mosaic[:40, :40] == expected[:40, :40]).all()
    assert (mosaic[-40:, -40:] == expected[-40:, -40:]).all()
    for length in (5, 64, 65, 333):
        covered = [
            pixel for start, part in _plan_tiles(length, 64) for pixel in range(start, start + 64)[part]
        ]
        assert covered == list(range(length))


def test_invalid_models_and_output_paths_are_rejected(street_directory, tmp_path):
    adapt = [
        "adapt",
        street_directory / "street-model",
        "--support",
        street_directory / "supports.yaml",
        "--out",
    ]
    assert "already exists" in run_verb(*adapt, street_directory / "street-model-2", status=2)
    assert "already exists" in run_verb(*adapt, street_directory / "scores.json", status=2)
    assert "inside the model" in run_verb(*adapt, street_directory / "street-model/new", status=2)
    assert "Did you mean 'car'" in run_verb(
        "train",
        "--dataset",
        street_directory / "streets.yaml",
        "--without",
        "cars",
        "--out",
        tmp_path,
        status=2,
    )
    model = Path(shutil.copytree(street_directory / "street-model", tmp_path / "model"))
    metadata = (model / "model.json").read_text()
    for changed, message in [
        (metadata.replace('"format": 1', '"format": 2'), "has model format 2"),
        (metadata.replace('"kind": "pop"', '"kind": "os"'), "needs the code of the method os"),
        (metadata[:-9], "is damaged"),
    ]:
        (model / "model.json").write_text(changed)
        with pytest.raises(InputError, match=message):
            api.Model.load(model)
    with pytest.raises(InputError, match="is not a model"):
        api.Model.load(tmp_path)


@pytest.mark.parametrize("encoder", [[], ["encoder.frozen=true", "base.views=1", "meta.views=1"]])
def test_extracted_model_reproduces_trial_scores_for_every_method(tmp_path, cache, encoder):
    methods = ["pop", "pop-mine", "op", "ft", "capl", "bam", "panet", "pfenet", "canet", "diam", "bcm"]
    (root := tmp_path / "data").mkdir()
    shapes.generate_dataset(root)
    for file in list(root.glob("*/val/val0[01]*.png")):
        if int(file.stem[3:]) >= 4:
            file.unlink()
    settings = ["base.steps=25", "base.lr=0.02", "base.orthogonality=1", "shots=2", f"data_root={root}"]
    run = run_stages(tmp_path / "run", f"methods={','.join(methods)}", *settings, *encoder)
    for trial in run.results.trials.itertuples():
        run_verb("extract", tmp_path / "run", "--method", trial.method, "--out", tmp_path / trial.method)
        scores = api.evaluate(api.Model.load(tmp_path / trial.method), "shapes", data_root=root)
        order = [shapes.DATASET_SPEC.classes.index(name) for name in scores.classes]
        expected = run.results.read_arrays(trial.key)["confusion"][-1][np.ix_(order, order)]
        # A sweep's cached features are rounded to bf16.
        assert np.abs(scores.confusion - expected).sum() <= 0.02 * expected.sum(), METHODS[trial.method].label
    assert "Choose one by its method" in run_verb(
        "extract", tmp_path / "run", "--out", tmp_path / "x", status=2
    )
    if encoder:
        run_verb("export", tmp_path / "pop-mine", "--out", tmp_path / "mine.onnx")
    assert "no ONNX form" in run_verb("export", tmp_path / "diam", "--out", tmp_path / "x", status=2)
    assert "Only a POP model" in run_verb(
        "adapt", tmp_path / "ft", "--support", "x.yaml", "--out", tmp_path / "x", status=2
    )


def compute_release_logits(weights, image):
    """Returns the logits of POP's released network for `image`, computed directly from `weights`."""

    def apply_conv_block(x, conv, norm, relu=True, **geometry):
        x = F.conv2d(x, weights[f"{conv}.weight"], **geometry)
        x = F.batch_norm(
            x, *(weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        )
        return x.relu() if relu else x

    x = image
    for n in (1, 2, 3):
        x = apply_conv_block(x, f"backbone.conv{n}", f"backbone.bn{n}", stride=2 if n == 1 else 1, padding=1)
    x = F.max_pool2d(x, 3, 2, 1)
    for stage, (block_count, dilation) in enumerate([(3, 1), (4, 1), (6, 2), (3, 4)], start=1):
        for block_index in range(block_count):
            prefix, stride = (
                f"backbone.layer{stage}.{block_index}",
                2 if (stage, block_index) == (2, 0) else 1,
            )
            y = apply_conv_block(x, f"{prefix}.conv1", f"{prefix}.bn1")
            y = apply_conv_block(
                y, f"{prefix}.conv2", f"{prefix}.bn2", stride=stride, padding=dilation, dilation=dilation
            )
            x = (
                x
                if block_index
                else apply_conv_block(
                    x, f"{prefix}.downsample.0", f"{prefix}.downsample.1", False, stride=stride
                )
            )
            x = (x + apply_conv_block(y, f"{prefix}.conv3", f"{prefix}.bn3", False)).relu()
    bins = [
        apply_conv_block(F.adaptive_avg_pool2d(x, b), f"decoder.stages.{i}.1", f"decoder.stages.{i}.2")
        for i, b in enumerate((1, 2, 3, 6))
    ]
    x = torch.cat([*(literal.upsample_logits(b, x.shape[2:], False) for b in bins), x], dim=1)
    x = apply_conv_block(x, "decoder.bottleneck.0", "decoder.bottleneck.1", padding=1)
    f = F.conv2d(x, weights["decoder.bottleneck.3.weight"], weights["decoder.bottleneck.3.bias"])[0]

    def g(name, x):
        return F.conv2d(
            F.conv2d(F.conv2d(x, weights[f"{name}.0.weight"]).relu(), weights[f"{name}.2.weight"]).relu(),
            weights[f"{name}.4.weight"],
        )[:, 0]

    base, novel = (literal.project_features(f[None], weights[name])[0] for name in ("base_emb", "novel_emb"))
    return torch.cat(
        [
            g("classifier_n", (f - base.sum(0) - novel.sum(0))[None]),
            g("classifier", base),
            g("classifier_n", novel),
        ]
    )


@torch.no_grad()
def test_imported_checkpoint_matches_reference_logits(shared, tmp_path):
    state = write_release_checkpoint(shared, tmp_path / "best.pth")
    run_verb("import", tmp_path / "best.pth", "--dataset", "voc", "--fold", 1, "--out", tmp_path / "model")
    model, image = api.Model.load(tmp_path / "model"), torch.randint(256, (1, 3, 65, 73))
    assert [each.name for each in model.metadata.classes[15:18]] == ["tvmonitor", "bus", "car"]
    normalized = (image / 255 - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor(
        [0.229, 0.224, 0.225]
    ).view(3, 1, 1)
    expected = compute_release_logits(
        {name.removeprefix("module."): value for name, value in state.items()}, normalized
    )
    logits = model.network.head.compute_logits(
        model.network.encode_images([F.pad(image, (0, 0, 0, 0, 0, 1), value=1).byte()])
    )
    assert expected.abs().max() > 0.1
    torch.testing.assert_close(logits[0], expected, rtol=0, atol=1e-4)

    torch.save(
        {k: v for k, v in state.items() if not re.search("novel_emb|classifier_n", k)}, tmp_path / "base.pth"
    )
    assert len(api.import_checkpoint(tmp_path / "base.pth", "voc", 1).classes) == 16
    with pytest.raises(InputError, match="misshapen"):
        api.import_checkpoint(tmp_path / "best.pth", "coco", 1)

    write_voc(tmp_path / "voc", train=1)  # The image contains classes 1, 8 and 15; 8 is novel in fold 1.
    replay = api.import_checkpoint(tmp_path / "base.pth", "voc", 1, data_root=tmp_path / "voc").replay
    assert replay["features"].shape == (1, 60, 60, 512)
    assert replay["labels"].unique().tolist() == [0, 1, 10, 255]
