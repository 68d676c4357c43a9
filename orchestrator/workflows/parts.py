"""Splits a sweep into parts, each with one backbone, one selection of images and one set of base models."""

import itertools
import math

from orchestrator.errors import InputError
from orchestrator.experiment.layers import GRID_PREFIX
from orchestrator.experiment.resolve import Experiment
from orchestrator.planning.axes import list_shared_axes
from orchestrator.planning.plan import select_methods
from orchestrator.workflows.base_models import load_base_models

MAX_PARTS = 1000


def split_experiment(experiment: Experiment) -> list[Experiment]:
    """Returns one experiment for each combination of values of the grid axes that all methods share."""
    axes = {axis: experiment.grid[axis] for axis in list_shared_axes(experiment)}
    if (count := math.prod(map(len, axes.values()))) > MAX_PARTS:
        raise InputError(f"--grid {', '.join(axes)} has {count:,} combinations; the limit is {MAX_PARTS:,}.")
    parts = []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        narrowed_axes = {GRID_PREFIX + axis: [value] for axis, value in point.items()}
        part = load_base_models(experiment.apply_overrides(point | narrowed_axes))
        part.check_settings_are_read(select_methods(part))
        parts.append(part)
    return parts
