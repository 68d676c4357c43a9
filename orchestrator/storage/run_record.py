"""run.json: the record of a sweep, from which and the finished jobs a report is built."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from orchestrator.config.methods import describe_method
from orchestrator.experiment.external_methods import get_method_name
from orchestrator.experiment.resolve import Experiment
from orchestrator.planning.axes import describe_recipe_values
from orchestrator.planning.draws import SCARCITY_DESCRIPTIONS, find_scarce_classes
from orchestrator.planning.plan import Plan
from popseg_datasets.index import DatasetIndex
from popseg_datasets.source import DatasetSpec

_HOLDOUT_NOTE = "The supplied base models may have trained on the held-out images, which would raise Base."


def describe_run(experiment: Experiment, plan: Plan, index: DatasetIndex) -> dict[str, Any]:
    dataset_spec, settings = experiment.dataset_spec, experiment.settings
    methods = plan.method_names
    return {
        "dataset": {
            "name": dataset_spec.name,
            "title": dataset_spec.title,
            "classes": dataset_spec.classes,
            "folds": [_order_novel_classes(dataset_spec, novel) for novel in dataset_spec.folds],
            "scored_classes": dataset_spec.transfer and sorted(dataset_spec.transfer.class_ids),
            "has_background": dataset_spec.has_background,
            "mask_values": index.mask_values
            or [c + dataset_spec.first_value for c in range(len(dataset_spec.classes))],
            "own": dataset_spec.family == "own",
            "benchmark": index.benchmark,
            "train_images": len(index.train),
            "val_images": len(index.val),
            "skipped": index.skipped,
            "scaling": asdict(index.train.scaling),
        },
        "recipe": settings.recipe,
        "protocol": settings.protocol,
        "precision": plan.bases[0].precision,
        "settings": settings.model_dump(
            mode="json", by_alias=True, exclude={"out", "resources", "address", "search"}
        )
        | {"baseline": settings.baseline and get_method_name(settings.baseline)},
        "methods": {name: describe_method(experiment.methods[name])._asdict() for name in methods},
        "method_settings": {name: experiment.describe_method_settings(name) for name in methods},
        "stored_keys": dict(plan.stored_keys),
        "departures": {name: _list_departures(experiment, plan, name) for name in methods},
        "recipe_values": {name: describe_recipe_values(experiment, name) for name in methods},
        "scarcity": _describe_scarce_classes(experiment, plan, index)
        + [_HOLDOUT_NOTE] * bool(settings.base_model and settings.data.holdout),
        "trials": [
            {
                "key": t.score.key,
                "base_key": t.score.base.key,
                "base_score_key": t.base_score.key,
                "method": t.method,
                "fold": t.fold,
                "shot": t.shot,
                "seed": t.seed,
                "lam": t.lam,
                "tau": t.tau,
            }
            | ({"axes": dict(t.axes)} if experiment.grid else {})
            | ({"step": t.step, "is_last_step": t.is_last_step} if t.step else {})
            for t in plan.trials
        ],
    }


def merge_runs(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the record of a sweep from those of its parts, with the values of its grid axes."""
    # A method that reads none of the axes that distinguish two parts has the same trials in both.
    trials = list({repr(trial): trial for run in runs for trial in run["trials"]}.values())
    grid: dict[str, dict[str, Any]] = defaultdict(dict)
    for trial in trials:
        for axis, value in trial.get("axes", {}).items():
            grid[axis][repr(value)] = value
    by_method = {
        field: {name: value for run in runs for name, value in run[field].items()}
        for field in ("methods", "recipe_values")
    }
    departures: dict[str, dict[str, None]] = defaultdict(dict)
    for name, keys in (item for run in runs for item in run["departures"].items()):
        departures[name] |= dict.fromkeys(keys)
    return (
        runs[0]
        | by_method
        | {
            "departures": {name: list(keys) for name, keys in departures.items()},
            "scarcity": list(dict.fromkeys(note for run in runs for note in run["scarcity"])),
            "grid": {axis: list(values.values()) for axis, values in grid.items()},
            "trials": trials,
        }
    )


def _order_novel_classes(dataset_spec: DatasetSpec, novel: tuple[int, ...]) -> list[int]:
    """Puts the classes that updates learn first, in the order of their logit channels."""
    return list(dict.fromkeys([*dataset_spec.select_scored_classes(novel), *novel]))


def _list_departures(experiment: Experiment, plan: Plan, name: str) -> list[str]:
    """Returns the settings of the method `name` that differ from the recipe's in any of its trials."""
    keys, recipe_values = experiment.list_changed_settings(name), describe_recipe_values(experiment, name)
    if experiment.base_models:  # A supplied model's own weights replace these.
        keys = [key for key in keys if key != "encoder.weights"]
    axes = (item for trial in plan.trials if trial.method == name for item in trial.axes.items())
    changed_axes = (axis for axis, value in axes if value != recipe_values[axis] and axis != "precision")
    return list(dict.fromkeys([*keys, *changed_axes]))


def _describe_scarce_classes(experiment: Experiment, plan: Plan, index: DatasetIndex) -> list[str]:
    cases = {
        (
            j.fold,
            j.base.training.filter_novel,
            j.shot,
            j.supports.min_area,
            not (j.training and j.rehearsal),
        ): j
        for j in plan.updates
    }
    found: dict[str, set[int]] = {kind: set() for kind in SCARCITY_DESCRIPTIONS}
    for job in cases.values():
        for class_id, kind in find_scarce_classes(job, index).items():
            found[kind].add(class_id)
    notes = []
    for kind, classes in found.items():
        names = [experiment.dataset_spec.classes[c] for c in sorted(classes)]
        if names:
            listed = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
            notes.append(f"In some trials these classes have {SCARCITY_DESCRIPTIONS[kind]}: {listed}.")
    return notes
