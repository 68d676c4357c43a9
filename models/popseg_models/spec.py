"""The declaration of a method. Planning reads it, so neither this module nor a spec imports PyTorch."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, lt=1)]
Width = Annotated[int, Field(gt=0, le=4096)]

REIMPLEMENTED_NOTE = "* Reimplemented from its description: this form of it has no public code."
FILTERED_NOTE = "† Trained without the images that hold novel classes."
DEFAULT_REPLAY_IMAGES = 8
"""For each base class. An update on a replay set overrides it with an option `images`."""

type Factory = str | Callable[..., Any]
"""A callable, or its `module:name`, which is imported only when a job needs it."""


def load_factory(factory: Factory) -> Callable[..., Any]:
    return pkgutil.resolve_name(factory) if isinstance(factory, str) else factory


class Section(BaseModel):
    """A group of settings. Each field is the setting `SECTION.FIELD`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class CostInputs(NamedTuple):
    """The sizes from which a method estimates its cost for `--dry-run`."""

    width: int
    cell_count: float
    """The positions of one image's feature map."""
    class_count: int
    support_count: int = 0
    head_flops: float = 0
    """One forward pass of the base head over one image."""
    loss_flops: float = 0
    """The cross-entropy of one image at label resolution."""


class HeadCost(NamedTuple):
    """The cost of a head beyond one weight vector for each class."""

    parameter_count: float = 0
    flops_per_class: float = 0
    """For a head that runs once for each class of a query."""


class UpdateCost(NamedTuple):
    base_image_count: int = 0
    """The base training images that the update encodes."""
    flops_per_query: float = 0


@dataclass(frozen=True)
class BaseSpec:
    """The head that base training fits. Methods with equal specs and settings share base models."""

    build: Factory
    """Returns a `Head`, from a `HeadInputSpec` and the fields of `options` as keyword arguments."""
    name: str = ""
    """Identifies the head in keys and in model.json. An external method's is derived from its source."""
    options: type[Section] = Section
    section: str = "head"
    """The section of `options`. If there is a `parent`, it also holds this phase's training settings."""
    parent: BaseSpec | None = None
    """A head that trains first. This one then trains on its frozen encoder, with the trial's shot count."""
    objective_settings: frozenset[str] = frozenset({"orthogonality", "relabel"})
    """Those of the two optional training settings that the head's `losses` reads."""
    episodic: bool = False
    """Whether its batches are episodes: queries, followed by their supports."""
    data_parallel: bool = False
    """Whether workers can split a batch, which requires that no loss compares its images."""
    concatenates_stages: bool = False
    """Whether it needs backbone maps of equal size."""
    has_orthogonal_rows: Callable[[Any], bool] = lambda options: False
    """If so, `encoder.width` must be at least the class count."""
    estimate_cost: Callable[[CostInputs, Mapping[str, Any]], HeadCost] = lambda sizes, options: HeadCost()

    @property
    def first_phase(self) -> BaseSpec:
        return self.parent or self


@dataclass(frozen=True)
class UpdateSpec:
    """How a base model learns the novel classes."""

    kind: Literal["gradient", "fit"]
    """`gradient` minimises the head's `losses`. `fit` passes the supports to its `register`."""
    adapt: Factory | None = None
    """Wraps a copy of the base head: `adapt(base, novel_count, shot_count, **options)` returns a `Head`.

    Without it, the base head's `add_classes` is called.
    """
    name: str = ""
    """Identifies the update in keys and in model.json. An external method's is derived from its source."""
    options: type[Section] | None = None
    section: str = ""
    """The section of `options`. An external method's defaults to the method's name."""
    initialize_from_replay: Factory | None = None
    """Makes a gradient update train on the replay set that a model stores, and not on the training set.

    It is called first, as `(head, supports, replay, has_background=...)`, with (features, labels) pairs.
    """
    estimate_cost: Callable[[CostInputs, Mapping[str, Any]], UpdateCost] = lambda sizes, options: UpdateCost()
    incremental: bool = False
    """Whether it can start from a head that it has already updated, with only the new classes' supports."""


GRADIENT_UPDATE, FIT_UPDATE = UpdateSpec("gradient", incremental=True), UpdateSpec("fit")


@dataclass(frozen=True)
class MethodSpec:
    label: str
    """The row's name in tables."""
    base: BaseSpec
    update: UpdateSpec | None
    """None for a fully supervised method, which trains on all classes at once."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Values by dotted key that define the method. They override every other source of settings."""
    recipes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The method's defaults by recipe name, in a recipe's format. A user's settings override them."""
    backbone: Factory | None = None
    """Returns an external method's own backbone: a module from normalised images to feature maps."""
    lambda_setting: str | None = None
    """The key of its regulariser's weight, which `--lambda` sets."""
    contrast: bool = False
    """Whether its last phase adds the class-mean regulariser, whose temperature `--tau` sets."""
    triplet: bool = False
    """Whether both phases add the triplet loss."""
    note: str = ""
    """A footnote of the tables that show it."""
    tables: Mapping[str, tuple[bool, ...]] = field(default_factory=dict)
    """The paper tables that have its row, each with the row's ticks under that table's factors."""
    priority: int = 3
    """The lowest in a sweep is the reference of paired differences, and comes first in figures."""

    @property
    def few_shot(self) -> bool:
        return self.update is not None


COMPARISON_TABLES: Mapping[str, tuple[bool, ...]] = {"1": (), "2": ()}
"""The comparisons on PASCAL-5i and COCO-20i."""
