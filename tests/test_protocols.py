"""DIaM's protocol, episodes, support lists, and the documented way to add a method."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from orchestrator.errors import InputError
from orchestrator.planning.draws import (
    build_support_label_table,
    draw_base_schedule,
    draw_supports,
    draw_update_schedule,
    select_base_images,
)
from orchestrator.planning.support_lists import read_supports
from orchestrator.report import write_report
from popseg_datasets.transforms import EVALUATION_VIEW, ViewId, ViewTransform, render_view
from tests.support import prepare_run, run_stages, write_voc

ROOT = Path(__file__).parents[1]
LEARNING = ["base.steps=100", "base.lr=0.01", "base.orthogonality=1"]


def test_diams_protocol_draws_supports_from_the_scored_images_and_does_not_score_them(tmp_path):
    run = run_stages(
        tmp_path, "protocol=diam", "methods=bcm,pop", "shots=2", "data.val_images=null", *LEARNING
    )
    index, (registered, trained) = run.workspace.index, run.plan.updates
    split, fold = index.update_split, registered.base.fold
    supports = np.ravel(draw_supports(registered, index))
    assert supports.min() >= len(index.train)
    assert ((split.areas[np.ix_(supports, fold.novel)] > 0) == np.eye(3).repeat(2, axis=0)).all()
    assert set(build_support_label_table(trained)[list(fold.base)]) == {0}
    assert max(
        draw_update_schedule(trained, index).schedule.get_batch(step)[1].image for step in range(50)
    ) < len(index.train)
    assert len(select_base_images(registered.base, index.train)) == len(index.train)

    trial = run.results.trials.iloc[0]
    (confusion,) = run.results.read_arrays(trial.key)["confusion"]
    assert confusion.sum() == (120 - 6) * 32 * 32  # At the input's size, not the images' 64 x 64.
    iou = 100 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1) - confusion.diagonal())
    base, novel = iou[list(fold.base[1:])].mean(), iou[list(fold.novel)].mean()
    assert 0 < base < iou[0]
    assert (trial.protocol, trial.base_miou, trial.total_miou) == (
        "diam",
        pytest.approx(base),
        pytest.approx((base + novel) / 2),
    )


def test_a_table_has_one_protocol_and_its_published_figures(tmp_path):
    settings = ["dataset=voc", f"data_root={write_voc(tmp_path / 'data', val=20)}", "methods=diam"]
    keys = set()
    for protocol, ours, theirs in (("pop", "73.92", "70.89"), ("diam", "70.89", "73.92")):
        run = run_stages(tmp_path / "run", *settings, f"protocol={protocol}")
        text, published = (
            write_report(run.workspace.run_directory),
            (tmp_path / "run/tables/published.md").read_text(),
        )
        assert re.findall(r"(\w+)'s protocol", (tmp_path / "run/tables/table1.md").read_text().lower()) == [
            protocol
        ]
        assert ("DIaM's protocol" in text) == (protocol == "diam")
        assert (ours in published, theirs in published) == (True, False)
        keys |= set(run.results.trials["key"])
        assert len(run.results.trials) == 1
    assert len(keys) == 2


def test_black_padding_and_rotation(tmp_path):
    voc = write_voc(tmp_path / "data", 1, 1)
    Image.new("RGB", (100, 70), "white").save(voc / "JPEGImages/2008_000000.jpg")
    Image.new("L", (100, 70), 15).save(voc / "SegmentationClassAug/2008_000000.png")
    train = prepare_run(tmp_path / "run", "dataset=voc", f"data_root={voc}", "methods=linear")[1].index.train
    pixels, labels = render_view(train, ViewId(0, EVALUATION_VIEW), ViewTransform(65, "black-pad"))
    assert (labels == 15).sum() == (pixels[..., 0] == 255).sum() == 64 * 40  # 65 x 46, floored to eights.
    assert pixels[..., 3].all()
    views = [render_view(train, ViewId(0, n), ViewTransform(100, "pad", rotation=10)) for n in range(12)]
    assert 2 < sum((labels[:70] == 255).any() for _, labels in views) < 10
    assert all(pixels[labels == 15, 0].mean() > 250 for pixels, labels in views)


def test_an_episode_is_a_query_and_other_images_of_one_base_class(tmp_path):
    plan, workspace = prepare_run(
        tmp_path, "methods=bam", "shots=3", "meta.filter_novel=true", "meta.episode_area=99"
    )
    job, areas = plan.bases[1], workspace.index.train.areas
    schedule, drawn_channels = draw_base_schedule(job, workspace.index.train).schedule, set()
    for step in range(60):
        episodes = np.reshape([view.image for view in schedule.get_batch(step)], (4, 2)).T
        for images, channel in zip(
            episodes, schedule.get_batches(range(step, step + 1))[1][0].tolist(), strict=True
        ):
            assert len(set(images)) == 4
            assert areas[images, job.fold.base[channel]].min() >= 99
            assert not areas[np.ix_(images, job.novel)].any()
            drawn_channels.add(channel)
    assert drawn_channels == set(range(1, 10))


def test_the_one_way_score_counts_only_images_that_show_the_class(tmp_path, monkeypatch):
    from popseg_models.methods.panet.head import PaNetHead

    monkeypatch.setattr(
        PaNetHead, "compute_one_way_margins", lambda self, encoded: encoded.features[:, :3].abs() + 1
    )
    run = run_stages(tmp_path, "methods=panet,pop")
    areas = run.workspace.index.val.areas[:, run.plan.bases[0].novel]
    everywhere = 100 * np.mean(areas.sum(0) / ((areas > 0).sum(0) * 64 * 64))
    assert run.results.trials["one_way_miou"].tolist() == pytest.approx([everywhere, np.nan], nan_ok=True)


def test_written_support_lists_are_read_back(tmp_path):
    first = run_stages(tmp_path / "first", "shots=2", "seeds=5")
    write_report(first.workspace.run_directory)
    file = tmp_path / "fold0_2shot_seed123.txt"
    ids = (tmp_path / "first/supports/fold0_2shot_seed5.txt").read_text().split()
    file.write_text("\r\n".join(ids) + " \r\n\r\n", encoding="utf-8-sig")
    settings = ["shots=2", "seeds=123", f"data.support_lists={tmp_path}"]
    second = run_stages(tmp_path / "second", *settings, "methods=pop,capl")
    assert (
        list(second.results.trials["support_ids"])
        == [ids, ids]
        == [first.results.trials["support_ids"][0]] * 2
    )

    train = first.workspace.index.train
    without = train.samples[train.areas[:, 1].argmin()].name
    for lines, complaint in [
        (ids[1:], "lists 5 images"),
        (["val0000", *ids[1:]], "'val0000', is not a training image"),
        ([without, *ids[1:]], "shows no plain red"),
    ]:
        file.write_text("\n".join(lines))
        with pytest.raises(InputError, match=complaint):
            prepare_run(tmp_path / "second", *settings)
    with pytest.raises(InputError, match=r"has no .*fold0_2shot_seed7\.txt"):
        prepare_run(tmp_path / "second", *settings, "seeds=7")


def test_the_releases_own_lists_are_read(shared):
    training = set((shared / "data/lists/voc-trainaug.txt").read_text().split())
    for shot in (1, 5):
        ids = read_supports(shared / "data/lists", 0, shot, 123, novel_classes=5)
        assert len(set(ids) & training) == 5 * shot


def test_a_list_of_ids_narrows_the_training_set(tmp_path):
    file = tmp_path / "ids.txt"
    file.write_text("\n".join(f"train{number:04}" for number in range(99, -1, -1)))
    train = prepare_run(tmp_path / "run", f"data.train_ids={file}")[1].index.train
    assert [sample.name for sample in train.samples] == sorted(file.read_text().split())
    file.write_text("train0001\nval0001")
    with pytest.raises(InputError, match="'val0001', which is no training image"):
        prepare_run(tmp_path / "run", f"data.train_ids={file}")


def test_the_documented_method_runs_and_finds_novel_classes(tmp_path):
    code, spec = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    assert code == (ROOT / "examples/nearest_mean.py").read_text()
    (tmp_path / "on_pop.py").write_text(code)
    (tmp_path / "on_linear.py").write_text(code + spec)
    methods = f"methods=pop,{tmp_path}/on_pop.py,{tmp_path}/on_linear.py"
    run = run_stages(tmp_path / "run", methods, "shots=5", *LEARNING)
    assert len(run.plan.bases) == 2
    assert run.results.trials["base_key"][0] == run.results.trials["base_key"][1]
    assert run.results.trials["novel_miou"][1] > 10
    assert "Nearest mean (linear)" in write_report(run.workspace.run_directory)
