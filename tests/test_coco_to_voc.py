"""`--dataset coco-to-voc`: base training on COCO-20i, with supports and scores from VOC."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from orchestrator import api
from orchestrator.planning import draws
from popseg_datasets.builtin import coco, coco_to_voc, voc
from tests.support import (
    prepare_run,
    read_confusion,
    run_smoke_verb,
    write_coco,
    write_voc,
)

# The test classes of each fold in Boudiaf et al., CVPR 2021.
PUBLISHED_FOLDS = [
    {"aeroplane", "boat", "chair", "diningtable", "dog", "person"},
    {"bicycle", "bus", "horse", "sofa"},
    {"bird", "car", "pottedplant", "sheep", "train", "tvmonitor"},
    {"bottle", "cat", "cow", "motorbike"},
]
SPEC = coco_to_voc.DATASET_SPEC
VOC_IDS = {coco_id: voc_id for voc_id, coco_id in enumerate(SPEC.transfer.class_ids)}


def test_novel_classes_are_the_published_ones():
    assert [
        {voc.CLASSES[VOC_IDS[c]] for c in SPEC.select_scored_classes(f)} for f in SPEC.folds
    ] == PUBLISHED_FOLDS


@pytest.fixture
def data_root(tmp_path, shared):
    (root := tmp_path / "data").mkdir()
    for name in ("coco-mini", "voc-mini"):
        (root / name).symlink_to(shared / "data" / name)
    return root


def test_scores_are_those_of_the_extracted_model_on_vocs_own_masks(tmp_path, data_root):
    options = ["--dataset", "coco-to-voc", "--data-root", data_root, "--folds", 1, "--methods", "ft,panet"]
    run_smoke_verb(tmp_path / "run", *options)
    validation = prepare_run(tmp_path / "plan", "dataset=coco-to-voc", f"data_root={data_root}")[1].index.val
    masks = {file.stem: file for file in (data_root / "voc-mini").rglob("SegmentationClass/*.png")}
    to_voc = np.array([VOC_IDS.get(class_id, 0) for class_id in range(len(coco.CLASSES))])
    predicted_classes = set()
    for trial in pd.read_parquet(tmp_path / "run/trials.parquet").itertuples():
        model, expected = api.extract(tmp_path / "run", key=trial.key), np.zeros((21, 21), int)
        assert len(model.classes) == 61 + len(PUBLISHED_FOLDS[1])
        for sample in validation.samples:
            truth, predicted = np.array(Image.open(masks[sample.name])), model.segment(sample.image)
            np.add.at(expected, (truth[truth < 255], to_voc[predicted[truth < 255]]), 1)
            predicted_classes |= set(np.unique(predicted))
        confusion = read_confusion(tmp_path / "run", trial.key)
        actual = confusion[np.ix_(SPEC.transfer.class_ids, SPEC.transfer.class_ids)]
        assert actual.sum() == confusion.sum() == expected.sum()
        assert np.abs(actual - expected).sum() < 0.01 * expected.sum()
        union = actual.sum(0) + actual.sum(1) - actual.diagonal()
        is_novel = np.isin(voc.CLASSES, list(PUBLISHED_FOLDS[1]))
        iou = 100 * actual.diagonal() / np.maximum(union, 1)
        assert trial.novel_miou == pytest.approx(iou[is_novel & (union > 0)].mean())
        assert trial.base_miou == pytest.approx(iou[~is_novel & (union > 0)].mean())
    assert predicted_classes - VOC_IDS.keys()


def test_base_models_are_cocos_and_only_the_supports_come_from_vocs_training_set(tmp_path, data_root):
    settings = ["dataset=coco-to-voc", f"data_root={data_root}", "update.steps=100"]
    plan, workspace = prepare_run(tmp_path / "transfer", *settings)
    coco_plan, _ = prepare_run(tmp_path / "coco", "dataset=coco", f"data_root={data_root / 'coco-mini'}")
    assert plan.bases[0].key == coco_plan.bases[0].key
    index = workspace.index
    draw = draws.draw_update_schedule(plan.updates[0], index)
    names_by_role = [set(), set()]
    for image, _, role in draw.schedule.count_uses(range(draw.steps)):
        names_by_role[role].add(index.update_split.samples[image].name)
    training_ids = set(next((data_root / "voc-mini").rglob("trainaug.txt")).read_text().split())
    assert len(names_by_role[0]) == len(PUBLISHED_FOLDS[0])
    assert names_by_role[0] <= training_ids
    assert names_by_role[1] <= {sample.name for sample in index.train.samples} - training_ids

    held_out = prepare_run(tmp_path / "held-out", *settings, "data.holdout=0.25")[1].index
    assert held_out.train.fingerprint == index.train.fingerprint
    assert held_out.val.index_by_name.keys() <= training_ids - held_out.extra_supports.index_by_name.keys()


def test_missing_or_ambiguous_data_and_supervised_methods_are_refused(tmp_path):
    def run_refused(*arguments):
        data = ["--dataset", "coco-to-voc", "--data-root", tmp_path / "data"]
        return run_smoke_verb(tmp_path / "run", *data, *arguments, status=2)

    write_coco(tmp_path / "data/coco")
    assert "has VOC's VOCdevkit/VOC2012" in run_refused()
    write_voc(tmp_path / "data/a"), write_voc(tmp_path / "data/b")
    assert "both hold VOC" in run_refused()
    assert "linear cannot run on coco-to-voc" in run_refused("--methods", "pop,linear")
