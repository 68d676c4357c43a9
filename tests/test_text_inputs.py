"""Tests the parsing of YAML files, `--set` and ID lists, and the class order of POP's release."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from orchestrator import api
from orchestrator.errors import InputError
from orchestrator.experiment.resolve import resolve
from orchestrator.planning.draws import draw_supports
from orchestrator.planning.support_lists import read_supports
from popseg_datasets.builtin import coco
from popseg_datasets.custom.description import read_description
from popseg_datasets.id_lists import read_ids
from popseg_datasets.source import DataError
from tests.layouts import write_file
from tests.support import write_release_checkpoint

ALIASES = ", ".join(["&a0 [x, x]", *(f"&a{i} [{', '.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 12))])
PYTHON_36_ORDER = [1, 33, 65, 5, 37, 69, 9, 41, 73, 13, 45, 77, 17, 49, 61, 21, 53, 25, 29, 57]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (f"[{ALIASES}]", "aliases expanded"),
        (f"[&a {'x' * 9000}, {'*a, ' * 200}]", "aliases expanded"),
        ("&a [*a]", "inside its own anchor"),
        ("[" * 3000 + "]" * 3000, "limit of 20 levels"),
        (f"[&a {'[' * 15}{']' * 15}, {'[' * 15}*a{']' * 15}]", "limit of 20 levels"),
        ("x" * (2 << 20), "over 1 MB"),
    ],
    ids=["aliases", "long-alias", "cycle", "nesting", "nested-alias", "size"],
)
def test_yaml_beyond_size_or_depth_limits_is_rejected(tmp_path, value, message):
    with pytest.raises(DataError, match=message):
        read_description(write_file(tmp_path / "data.yaml", f"classes: {value}"))
    with pytest.raises(InputError, match=message):
        resolve(write_file(tmp_path / "experiment.yaml", f"seeds: {value}"))
    with pytest.raises(InputError, match=message):
        resolve(None, [f"seeds={value}"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("update: {steps: 10.000}", "update.steps to 10.000: it is ambiguous"),
        ("update.steps: 10,000", "no thousands separator"),
        ("update.steps: 10 000", "no thousands separator"),
        ("update.lr: 0,01", "decimal point"),
        ("update: {lr: 0,01}", "comma before 01 splits a number"),
        ("seeds: [1.000]", "ambiguous"),
        ("seeds: 1,000", "ambiguous"),
        ("lambda: 0,5", "decimal separator"),
        ("lambda: [0,05]", "splits a number"),
        ("update.steps: 10\nupdate: {steps: 20}", "update.steps is given twice"),
        ("update:\n\tsteps: 5", "Replace tabs by spaces"),
        ("recipe:\u00a0smoke\nseeds: 1", "non-breaking spaces"),
        ("out: #1", "'#1' is read as a comment"),
        ("out: runs/trial #2", "'#2' is read as a comment"),
    ],
)
def test_ambiguous_experiment_file_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        resolve(write_file(tmp_path / "experiment.yaml", text))


@pytest.mark.parametrize(
    ("assignment", "message"), [("base.steps=2.000", "ambiguous"), ("out=a #b", "read as a comment")]
)
def test_ambiguous_assignment_is_rejected(assignment, message):
    with pytest.raises(InputError, match=message):
        resolve(None, [assignment])


def test_unambiguous_yaml_is_parsed(tmp_path):
    text = """
#decade of work
base: &shared {steps: 010, lr: 1.250} #both phases
update: *shared
seeds: 1,5,10 #3
lambda: [0,1]
data.val_images: # all of them
"""
    settings = resolve(write_file(tmp_path / "experiment.yaml", text), ["out=a#b"]).settings
    assert (settings.update.steps, settings.update.lr, settings.seeds) == (10, 1.25, (1, 5, 10))
    assert (settings.lam, settings.data.val_images, settings.out) == ((0, 1), None, "a#b")


@pytest.mark.parametrize(
    "text",
    [
        'classes: {"#800000": car}\nignore: #ffffff',
        'classes: {"#800000": car}\nignore:\n  - #ffffff',
        'classes: {"#800000": car}\nignore: ["#010101", #ffffff\n  ]',
        'classes:\n  "#800000": car\n  #008000: tree',
        "classes:\n  1: crack #1\n  2: crack #2",
    ],
)
def test_value_parsed_as_a_comment_is_rejected(tmp_path, text):
    with pytest.raises(DataError, match=r"line [23]: .* is read as a comment"):
        read_description(write_file(tmp_path / "data.yaml", text + "\ntrain: {images: i, masks: m}"))


@pytest.mark.parametrize(
    "line",
    [
        "{0}",
        '"{0}",,',
        "{0}.jpg",
        "JPEGImages/{0}.jpg SegmentationClassAug/{0}.png",
        "/JPEGImages/{0}.jpg\t/SegmentationClassAug/{0}.png",
        '"my images\\{0}.JPG";"my masks\\{0}.png"',
    ],
)
def test_read_ids_accepts_common_line_formats(tmp_path, line):
    ids = ["2007_000032", "scene 1.2"]
    text = "\ufeff# training images\r\n" + "".join(line.format(item) + "\r\n\r\n" for item in ids)
    assert read_ids(write_file(tmp_path / "ids.txt", text)) == ids


def test_support_lists_are_found_in_fold_directories(tmp_path):
    write_file(tmp_path / "fold2/fold2_1shot_seed123.txt", "a\nb\n")
    assert read_supports(tmp_path, 2, 1, 123, 2) == ("a", "b")


@pytest.mark.parametrize("order", [PYTHON_36_ORDER, sorted(PYTHON_36_ORDER)])
def test_support_list_class_order_is_inferred_from_its_images(order):
    """Image c contains class c. Class 1 also occurs in every image, like COCO's frequent person class."""
    areas = np.eye(81, dtype=int)
    areas[:, 1] = 1
    split = SimpleNamespace(areas=areas, index_by_name={str(image): image for image in range(81)})
    job = SimpleNamespace(
        shot=1,
        trial_classes=coco.DATASET_SPEC.folds[0],
        new_classes=coco.DATASET_SPEC.folds[0],
        supports=SimpleNamespace(listed=tuple(map(str, order))),
    )
    assert draw_supports(job, SimpleNamespace(update_split=split)) == [[c] for c in sorted(order)]


def test_importing_an_updated_coco_checkpoint_requires_class_order(shared, tmp_path):
    file = tmp_path / "best.pth"
    state = {
        name.removeprefix("module."): value for name, value in write_release_checkpoint(shared, file).items()
    }
    state |= {"base_emb": torch.randn(60, 512), "novel_emb": torch.randn(20, 512)}
    torch.save(state, file)
    with pytest.raises(InputError, match=r"--class-order python3\.6"):
        api.import_checkpoint(file, "coco", 0)
    for name, order in (("python3.6", PYTHON_36_ORDER), ("ascending", sorted(PYTHON_36_ORDER))):
        model = api.import_checkpoint(file, "coco", 0, class_order=name)
        names = [item.name for item in model.metadata.classes[61:]]
        rows = [names.index(coco.CLASSES[class_id]) for class_id in order]
        assert torch.equal(model.network.head.phases[1].prototypes[rows].cpu(), state["novel_emb"])
