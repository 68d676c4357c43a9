"""The caveat of a run, and the notes that several tables share."""

from orchestrator.config.protocols import PROTOCOLS
from orchestrator.report.frames import Results

HARMONIC_MEAN_NOTE = "HM is the harmonic mean of the averaged Base and Novel."
STD_NOTATION = "mean ± std"

_REHEARSAL_KEY = "incremental.rehearsal"


def build_caveat(results: Results) -> str:
    """Returns the warning that accompanies every table: how the run differs from the benchmark setup."""
    run, sentences = results.run, []
    dataset = run["dataset"]
    if run["recipe"] == "smoke":
        sentences.append("The smoke recipe only tests the pipeline: these scores mean nothing.")
    if run["protocol"] != "pop":
        sentences.append(PROTOCOLS[run["protocol"]].note)
    if _has_unlabelled_rehearsal(results):
        sentences.append("Updates may reread base images and earlier supports, which PIFS forbids.")
    elif results.is_incremental and not any(key.endswith(_REHEARSAL_KEY) for key in results.axis_keys):
        sentences.append(
            "No step rereads old data, so an update that relies on base images forgets. "
            f"{_REHEARSAL_KEY}=true lifts that rule."
        )
    if has_supplied_base_models(results):
        sentences.append("The base models were given by --base-model, not trained by this sweep.")
    if run["settings"]["data"]["holdout"]:
        sentences.append("Scored on images held out of the training set, not on the validation set.")
    elif not dataset["benchmark"] and dataset["name"] != "shapes" and not dataset["own"]:
        sentences.append(
            f"Not the whole benchmark: {dataset['train_images']:,} training and {dataset['val_images']:,} "
            "validation images."
        )
    if changed := sorted({key for keys in run["departures"].values() for key in keys}):
        sentences.append(f"Changed from the {run['recipe']} recipe: {', '.join(changed)}.")
    if skipped := dataset.get("skipped"):
        names = ", ".join(skipped[:5]) + f" and {len(skipped) - 5} more" * (len(skipped) > 5)
        sentences.append(f"Left out as unreadable: {names}.")
    return " ".join(sentences)


def has_supplied_base_models(results: Results) -> bool:
    return bool(results.run["settings"].get("base_model")) or "base_model" in results.axis_keys


def _has_unlabelled_rehearsal(results: Results) -> bool:
    """Returns whether a method uses rehearsal, and the row labels do not show it."""
    if not results.is_incremental or _REHEARSAL_KEY in results.axis_keys:
        return False
    default = results.run["settings"]["incremental"]["rehearsal"]
    overrides = results.run.get("method_settings", {})
    return any(
        overrides.get(method, {}).get(_REHEARSAL_KEY, default)
        for method in results.planned["method"].unique()
        if f"per_method.{method}.{_REHEARSAL_KEY}" not in results.axis_keys
    )


def get_run_notes(results: Results) -> list[str]:
    return results.run["scarcity"]


def describe_metric(results: Results, metric_name: str = "mIoU") -> str:
    """Returns the end of a table's title, which names the metric and what follows a ± sign."""
    has_spread = results.planned["seed"].nunique() > 1
    return f"({metric_name}, %{f'; {STD_NOTATION}' * has_spread})"


def build_averaging_note(results: Results, *, few_shot: bool) -> str:
    planned = results.planned
    seeds, folds = planned["seed"].nunique(), sorted(planned["fold"].dropna().unique())
    over_folds = (
        f"Each seed's mean over fold{'s' * (len(folds) > 1)} {', '.join(map(str, folds))}. " * few_shot
    )
    over_seeds = f"Mean ± standard deviation over {seeds} seeds" if seeds > 1 else "One seed"
    return f"At the end of training, with the {results.run['recipe']} recipe. {over_folds}{over_seeds}."
