"""Writes run directories with random confusion matrices, so that report tests need no training."""

import csv
import itertools
import json

import numpy as np

from orchestrator.planning.jobs import compute_digest
from tests.support import FIXTURES

CLASS_NAMES = ["background", "a", "b", "c", "d", "e", "f"]
FOLDS = [[1, 2], [5, 3]]
BASE_SECONDS, UPDATE_SECONDS, EVALUATION_SECONDS = 100.0, 4.0, 0.5


def write_manifest(directory, kind, key, job, **fields):
    (directory / kind / key).mkdir(parents=True, exist_ok=True)
    environment = {"versions": {}, "commit": "0123abc", "hardware": "Test <GPU>"}
    manifest = {"key": key, "job": {"kind": kind, "version": 1, **job}, **fields, **environment}
    (directory / kind / key / "manifest.json").write_text(json.dumps(manifest))


def build_curve(point_count):
    return [
        {"step": 2 * n, "loss": 3 / n, "cross_entropy": 2 / n, "key": 1 / n}
        for n in range(1, point_count + 1)
    ]


def write_score(directory, key, job, *, labelled, predicted, **fields):
    """Writes random counts in the rows `labelled` and the columns `predicted`, and zeros elsewhere."""
    rng, class_count = np.random.default_rng(int(key, 16)), len(CLASS_NAMES)
    counts = rng.integers(1, 30, (class_count, class_count)) + np.diag(rng.integers(400, size=class_count))
    confusion = np.zeros_like(counts)
    confusion[np.ix_(labelled, predicted)] = counts[np.ix_(labelled, predicted)]
    write_manifest(
        directory,
        "scores",
        key,
        job,
        scarce_classes={},
        base_seconds=BASE_SECONDS,
        evaluation_seconds=EVALUATION_SECONDS,
        **fields,
    )
    arrays = {"confusion": confusion[None], "one_way": np.zeros((2, 2)), "cosines": np.eye(len(predicted))}
    np.savez_compressed(directory / "scores" / key / "scores.npz", **arrays)


def write_trial(directory, variant, fold, novel, seed, *, incremental, scored, curve_point_count):
    """Writes the jobs of one trial, and returns its entries in run.json."""
    base_axes = {key: value for key, value in variant.get("axes", {}).items() if key.startswith("base.")}
    base_key = compute_digest([variant["method"] == "ft", fold, base_axes])
    base_score_key, base = compute_digest(base_key), [c for c in scored if c not in novel]
    if not (directory / "base" / base_key).exists():
        write_manifest(
            directory, "base", base_key, {"parent": None}, seconds=BASE_SECONDS, curve=build_curve(3)
        )
        job = {"base": base_key, "update": None}
        labelled = base if incremental else scored
        write_score(
            directory, base_score_key, job, labelled=labelled, predicted=base, support_ids=[], seconds=0
        )
    entries = []
    for step in range(1, len(novel) + 1) if incremental else [len(novel)]:
        update_key = compute_digest([variant, fold, seed, step])
        key, known = compute_digest(update_key), base + [c for c in novel[:step] if c in scored]
        fields = {"support_ids": [f"{c}-{seed}" for c in novel[:step]], "seconds": UPDATE_SECONDS + seed}
        write_manifest(directory, "updates", update_key, {}, curve=build_curve(curve_point_count), **fields)
        write_score(
            directory,
            key,
            {"base": base_key, "update": update_key},
            labelled=known,
            predicted=known,
            **fields,
        )
        entry = {"key": key, "base_key": base_key, "base_score_key": base_score_key, "lam": None, "tau": None}
        entry |= {"fold": fold, "shot": 1, "seed": seed} | variant
        entries.append(entry | ({"step": step, "is_last_step": step == len(novel)} if incremental else {}))
    return entries


def write_run(
    directory, variants, *, folds=FOLDS, seed_count=3, curve_point_count=2, dataset=(), settings=(), **fields
):
    """`variants` are the `method`, `lam`, `tau` and `axes` of trials. The other arguments update run.json."""
    run = json.loads((FIXTURES / "format-1/run/run.json").read_text()) | fields
    run["dataset"] |= {"classes": CLASS_NAMES, "folds": folds} | dict(dataset)
    run["settings"] |= {"incremental": {"rehearsal": False}} | dict(settings)
    run["departures"] = fields.get("departures", {variant["method"]: [] for variant in variants})
    options = {
        "incremental": run["protocol"] == "incremental",
        "scored": run["dataset"].get("scored_classes", range(len(CLASS_NAMES))),
        "curve_point_count": curve_point_count,
    }
    run["trials"] = [
        entry
        for variant, (fold, novel), seed in itertools.product(variants, enumerate(folds), range(seed_count))
        for entry in write_trial(directory, variant, fold, novel, seed, **options)
    ]
    (directory / "run.json").write_text(json.dumps(run))
    return run


def read_table(run_directory, name):
    with (run_directory / "tables" / f"{name}.csv").open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def read_pixels(directory, key):
    """Returns the true and the predicted class of every pixel that the score `key` counted."""
    confusion = np.load(directory / "scores" / key / "scores.npz")["confusion"][-1]
    return [np.repeat(axis.ravel(), confusion.ravel()) for axis in np.indices(confusion.shape)]


def compute_miou(truth, predicted, class_ids):
    """Computes mIoU from pixels, independently of `orchestrator.evaluation.metrics`."""
    masks = [(truth == class_id, predicted == class_id) for class_id in class_ids]
    return 100 * np.mean([(a & b).sum() / (a | b).sum() for a, b in masks])


def compute_scores(directory, run, **criteria):
    """Returns (Base, Novel) as an array [fold, seed, 2] for the trials whose entries match `criteria`."""
    scores = []
    for trial in run["trials"]:
        if criteria.items() <= trial.items():
            novel, pixels = run["dataset"]["folds"][trial["fold"]], read_pixels(directory, trial["key"])
            base = [c for c in range(len(CLASS_NAMES)) if c not in novel]
            scores.append([compute_miou(*pixels, ids) for ids in (base, novel[: trial.get("step")])])
    return np.reshape(scores, (len(run["dataset"]["folds"]), -1, 2))


def record_figures(monkeypatch, module):
    """Returns a dictionary that receives the matplotlib figures that `module` draws, by name."""
    figures = {}
    monkeypatch.setattr(module, "render_figure", lambda name, caption, figure: figures.update({name: figure}))
    return figures
