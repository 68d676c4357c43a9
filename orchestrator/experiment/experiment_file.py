"""Writes an experiment as a file that `resolve` reads back."""

import yaml

from orchestrator import __version__
from orchestrator.experiment import layers
from orchestrator.experiment.resolve import Experiment, dump_settings

_MACHINE_KEYS = ("out", "address")


def collect_portable_settings(experiment: Experiment) -> layers.Layer:
    """Returns the user's settings with absolute paths, except for where the experiment runs."""
    values = dump_settings(experiment.settings)
    given = {key: values.get(key, value) for key, value in experiment.user_layer.items()}
    return {key: value for key, value in layers.resolve_paths(given).items() if key not in _MACHINE_KEYS}


def render_experiment_file(experiment: Experiment, precision: str, *, is_search: bool = False) -> bytes:
    """Returns the file that repeats `experiment` on any hardware. `precision` replaces `auto`."""
    omitted = ("resources.",) if is_search else ("resources.", "search.")
    settings = {k: v for k, v in collect_portable_settings(experiment).items() if not k.startswith(omitted)}
    if "precision" not in experiment.grid:
        settings["precision"] = precision
    if "://" in experiment.out:  # In a local run directory, `out` defaults to the file's directory.
        settings["out"] = experiment.out
    verb = "search" if is_search else "sweep"
    header = (
        f"# Written by popseg {__version__}. To repeat or resume: popseg {verb} {layers.EXPERIMENT_FILE}\n"
    )
    return (header + yaml.safe_dump(settings, allow_unicode=True)).encode()
