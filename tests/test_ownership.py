"""No command deletes or replaces a file that popseg did not write, or that was edited since."""

import errno
import json
import shutil

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from orchestrator import api
from orchestrator.errors import InputError, OutputError
from orchestrator.experiment.resolve import resolve
from orchestrator.report import copy_run, start_run, write_report
from orchestrator.storage import outputs
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.workflows.prepare import open_run_directory
from orchestrator.workflows.sweep import check_default_directory
from tests.support import FIXTURES, run_stages, run_verb

MODEL, DATASET, IMAGE_FILE = (
    FIXTURES / "format-1/model",
    FIXTURES / "data/data.yaml",
    FIXTURES / "data/images/val/0.png",
)
USER_FILES = ["supports/images/a.jpg", "figures/mine.png", "tables/notes.tex", "shards/0.npz", "base/x/y.txt"]


def write_user_files(directory):
    for name in USER_FILES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def run_sweep_and_report(directory, *settings):
    run = run_stages(directory, "data.val_images=2", *settings)
    run.workspace.run_directory.remove_shards()
    write_report(run.workspace.run_directory)
    return run.workspace.run_directory


def test_sweeps_keep_user_files_and_edits_but_delete_stale_outputs(tmp_path):
    write_user_files(tmp_path)
    run_directory = run_sweep_and_report(tmp_path, "seeds=0,1")
    (edited := tmp_path / "supports/fold0_1shot_seed0.txt").write_text("edited")
    run_sweep_and_report(tmp_path, "seeds=2")
    assert [(tmp_path / name).read_text() for name in USER_FILES] == USER_FILES
    assert edited.read_text() == "edited"
    assert not (tmp_path / "supports/fold0_1shot_seed1.txt").exists()

    (table := tmp_path / "tables/table1.tex").write_text("edited")
    with pytest.raises(OutputError, match=r"table1\.tex is not popseg's, or was edited"):
        run_sweep_and_report(tmp_path, "seeds=1,2")
    assert table.read_text() == "edited"
    assert "over 2 seeds" in (tmp_path / "tables/table1.md").read_text()
    table.unlink()
    write_report(run_directory, skip_if_current=True)
    assert "over 2 seeds" in table.read_text()


def test_a_report_from_before_the_ledger_is_replaced_with_a_backup_of_its_edits(tmp_path):
    run_directory = run_sweep_and_report(tmp_path)
    (tmp_path / outputs.DIGEST_REGISTRY_NAME).unlink()
    write_user_files(tmp_path)
    (tmp_path / "tables/table1.md").write_text("edited")
    run_sweep_and_report(tmp_path, "seeds=1")
    assert (tmp_path / "previous-report/tables/table1.md").read_text() == "edited"
    assert "POP" in (run_directory.path / "tables/table1.md").read_text()
    assert not (tmp_path / "supports/fold0_1shot_seed0.txt").exists()
    assert [(tmp_path / name).read_text() for name in USER_FILES] == USER_FILES


def test_a_copy_replaces_no_file_in_its_destination(tmp_path):
    source, destination = run_sweep_and_report(tmp_path / "run"), RunDirectory(tmp_path / "copy")
    for directory, text in ((source.path, "source"), (destination.path, "destination")):
        for name in ("notes.txt", "logs/ray.log"):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)
    copy_run(source, destination)
    assert [(destination.path / name).read_text() for name in ("notes.txt", "logs/ray.log")] == [
        "destination"
    ] * 2
    assert write_report(destination).splitlines()[:-1] == write_report(source).splitlines()[:-1]


def test_a_ledger_survives_a_crash_between_two_files_and_stays_in_its_directory(tmp_path, monkeypatch):
    directory, write_atomically = tmp_path / "run", outputs.write_atomically
    outputs.FileDigestRegistry(directory).write_files({"a": b"1", "b": b"1"})

    def crash_at_second_file(file, content, **options):
        if file.name == "b":
            raise KeyboardInterrupt
        write_atomically(file, content, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(outputs, "write_atomically", crash_at_second_file)
        outputs.FileDigestRegistry(directory).write_files({"a": b"2", "b": b"2"})
    (digest_registry := outputs.FileDigestRegistry(directory)).write_files({"a": b"3", "b": b"3"})
    assert [(directory / name).read_bytes() for name in "ab"] == [b"3", b"3"]

    (tmp_path / "outside").write_bytes(b"4")
    digest_registry.record_files({"../outside": b"4"})
    digest_registry.remove_files(digest_registry.list_names())
    assert sorted(file.name for file in tmp_path.rglob("[!.]*")) == ["outside", "run"]


def test_datasets_with_the_same_name_do_not_share_the_default_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (
        resolve(None, dataset=str(shutil.copytree(DATASET.parent, name) + "/data.yaml")) for name in "ab"
    )
    start_run(
        run_directory := open_run_directory(first),
        {"settings": {"dataset": first.settings.dataset}, "trials": []},
    )
    check_default_directory(first, run_directory)
    with pytest.raises(InputError, match=r"holds the results of .*a/data\.yaml, not of .*b/data\.yaml"):
        check_default_directory(second, open_run_directory(second))
    shutil.rmtree("a")  # Simulates a moved dataset.
    check_default_directory(second, run_directory)


def test_evaluate_replaces_only_its_own_unedited_scores(tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "model")
    evaluate = ["evaluate", model, "--dataset", DATASET, "--json"]
    assert "is not popseg's" in run_verb(*evaluate, model / "model.json", status=2)
    assert (model / "model.json").read_bytes() == (MODEL / "model.json").read_bytes()
    scores = tmp_path / "scores.json"
    run_verb(*evaluate, scores)
    run_verb(*evaluate, scores, "--without", "red")
    assert "red" not in json.loads(scores.read_text())["iou"]
    scores.write_text(edited := scores.read_text().replace("green", "grass"))
    run_verb(*evaluate, scores, status=2)
    assert scores.read_text() == edited


def test_predict_keeps_a_corrected_mask_that_still_has_its_text_chunks(tmp_path):
    model, mask_file = api.Model.load(MODEL), tmp_path / "0.png"
    assert [api.predict(model, IMAGE_FILE, tmp_path).problems for _ in range(2)] == [[], []]
    mask, text = Image.open(mask_file), PngImagePlugin.PngInfo()
    for key, value in mask.text.items():
        text.add_text(key, value)
    assert len(text.chunks) == 2
    mask.putpixel((0, 0), 77)
    mask.save(mask_file, pnginfo=text, compress_level=3)
    (problem,) = api.predict(model, IMAGE_FILE, tmp_path).problems
    assert "was edited" in problem
    assert np.asarray(Image.open(mask_file))[0, 0] == 77


def test_predict_output_names_are_unique(tmp_path):
    names = ["a.jpg", "a.png", "a.jpg.png", "b.png", "b.overlay.png", "B.png", "c.png"]
    (tmp_path / "photos").mkdir()
    for width, name in enumerate(names, start=20):
        Image.new("RGB", (width, 20)).save(tmp_path / "photos" / name)
    masks, problems = api.predict(api.Model.load(MODEL), tmp_path / "photos", tmp_path / "out", overlays=True)
    assert not problems
    assert len({file.name.lower() for file in (tmp_path / "out").iterdir()}) == 2 * len(names)
    assert [Image.open(masks[tmp_path / "photos" / name]).width for name in names] == list(range(20, 27))
    assert masks[tmp_path / "photos/c.png"].name == "c.png"


def test_invalid_output_name_fails_only_its_image(tmp_path):
    for name in ("blocked/a.png", "x" * 250 + ".png", "fine.png"):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(IMAGE_FILE, tmp_path / "photos" / name)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/blocked").write_text("user file")
    output = run_verb(
        "predict", MODEL, tmp_path / "photos", "--overlays", "--out", tmp_path / "out", status=1
    )
    assert output.count("Failed: Cannot write") == 2
    assert (tmp_path / "out/fine.overlay.png").exists()
    assert "too small" in run_verb(
        "predict", MODEL, IMAGE_FILE, "--tile", 0, "--out", tmp_path / "out", status=2
    )


def test_training_is_kept_until_its_model_is_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    train = ["train", "--dataset", DATASET, "--recipe", "smoke", "--out", tmp_path / "model"]

    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(api.Model, "save", raise_disk_full)
        assert "Its training is kept" in run_verb(*train, status=1)
    monkeypatch.setattr(api.training, "train_base", None)  # Training again would fail.
    run_verb(*train)
    assert len(repr(api.Model.load(tmp_path / "model")).splitlines()) == 1
    assert not list(tmp_path.glob("cache/training/*/base"))
