"""The settings that belong to no particular method. docs/settings.md explains each."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from popseg_models.spec import Fraction, Section, Width


def split_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [value]


type Axis[T] = Annotated[
    tuple[T, ...],
    Field(min_length=1),
    BeforeValidator(split_list),
    AfterValidator(lambda values: tuple(dict.fromkeys(values))),
]
"""A list, one value, or values between commas. Duplicates are removed."""

Seed = Annotated[int, Field(ge=0, lt=2**32)]
Precision = Literal["fp32", "bf16"]
Execution = Literal["auto", "eager", "graph", "compiled"]
Side = Annotated[int, Field(ge=16, le=4096)]


def _check_scale_order(scale: tuple[float, float]) -> tuple[float, float]:
    if scale[0] > scale[1]:
        raise ValueError("scale must be [minimum, maximum]")
    return scale


_Factor = Annotated[float, Field(ge=0.1, le=4)]
Scale = Annotated[tuple[_Factor, _Factor], AfterValidator(_check_scale_order)]


class DataSettings(Section):
    holdout: Fraction = 0
    val_images: PositiveInt | None = None
    train_ids: Path | None = None
    support_lists: Path | None = None
    skip_unreadable: Axis[str] | None = None


class EncoderSettings(Section):
    backbone: str
    weights: str = "pretrained"
    frozen: bool = False
    decoder: Literal["pyramid", "linear", "segformer", "none"]
    width: Width
    rectified: bool = False
    stages: bool = False


class ViewSettings(Section):
    size: Side
    fit: Literal["pad", "black-pad", "stretch", "short-side"]
    scale: Scale = (1.0, 1.0)
    flip: bool = True
    colour_jitter: bool = False
    max_class_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    rotation: Annotated[float, Field(ge=0, le=180)] = 0
    blur: bool = False


class HeadSettings(Section):
    """The name of a `BaseSpec`, and its options as extra fields."""

    model_config = ConfigDict(extra="allow")

    kind: str

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}


class ContrastSettings(Section):
    weight: NonNegativeFloat = 0.1
    tau: PositiveFloat = 0.07
    normalize: bool = True
    anchor: Literal["means", "prototypes"] = "means"
    reduction: Literal["mean", "sum"] = "mean"


class TripletSettings(Section):
    base_weight: NonNegativeFloat = 0.5
    weight: NonNegativeFloat = 1.0
    margin: NonNegativeFloat = 1.0
    count: Annotated[int, Field(gt=0, le=10_000)] = 50


class TrainingSettings(Section):
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: Annotated[int, Field(gt=0, le=4096)]
    optimizer: Literal["sgd", "adamw"]
    lr: PositiveFloat
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat
    no_decay: Literal["head-biases", "layer-norms"] = "head-biases"
    decay_power: NonNegativeFloat
    decay_every: PositiveInt | None = None
    warmup_steps: NonNegativeInt = 0
    clip: PositiveFloat | None = 5.0
    label_stride: Annotated[int, Field(gt=0, le=16)] = 1
    average_over: Literal["labelled", "all"] = "labelled"
    orthogonality: NonNegativeFloat = 10.0

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give either epochs or steps")
        return self


class BaseTrainingSettings(TrainingSettings):
    backbone_lr: PositiveFloat | None = None
    views: PositiveInt | None = None
    filter_novel: bool = False
    episode_area: PositiveInt = 2048
    seed: Seed = 0


class SecondPhaseSettings(BaseTrainingSettings):
    """Trains a head on a trained parent. `size` and `scale` override those of `views`."""

    size: Side | None = None
    scale: Scale | None = None


class UpdateSettings(TrainingSettings):
    scope: Literal["head", "decoder"] = "head"
    relabel: bool = True
    resample: bool = True
    min_area: PositiveInt = 16_384
    distinct: bool = True
    pool_images: PositiveInt | None = None
    base_views: PositiveInt | None = None
    support_views: PositiveInt | None = None
    snapshots: Annotated[int, Field(ge=0, le=500)] = 0

    @model_validator(mode="after")
    def _check_even_batch(self) -> Self:
        if self.batch_size % 2:
            raise ValueError("batch_size must be even, as each support is paired with a base image")
        return self


class IncrementalSettings(Section):
    classes_per_step: PositiveInt = 1
    rehearsal: bool = False


def _check_node_path(path: str) -> str:
    if not (path.startswith(("~", "$")) or Path(path).is_absolute()):
        raise ValueError("the path must be absolute or start with ~ or $, as each node resolves it")
    return path


class ResourceSettings(Section):
    """These change how long a sweep takes, and its results only by rounding."""

    cpus: PositiveInt | None = None
    gpus: NonNegativeInt | None = None
    workers: PositiveInt | None = None
    trials_per_gpu: PositiveInt = 8
    execution: Execution = "auto"
    bank_gb: NonNegativeFloat = 64
    feature_cache: Annotated[str, AfterValidator(_check_node_path)] | None = None
    """Not a `Path`, as each node expands its own `~` and environment variables."""
    checkpoint_seconds: NonNegativeFloat = 180


class SearchSettings(Section):
    space: dict[str, Any] | None = None
    trials: Annotated[int, Field(gt=0, le=10_000)] = 20
    algorithm: Literal["tpe", "random"] = "tpe"
    metric: Literal["total_miou", "novel_miou", "base_miou", "harmonic_miou", "macc"] = "total_miou"
    first_rung: PositiveInt = 2
    keep_one_in: Annotated[float, Field(gt=1)] = 3
    seed: Seed = 0


class PerMethodSettings(Section):
    """The sections that may differ from method to method."""

    encoder: EncoderSettings
    views: ViewSettings
    contrast: ContrastSettings = ContrastSettings()
    triplet: TripletSettings = TripletSettings()
    base: BaseTrainingSettings
    update: UpdateSettings
    incremental: IncrementalSettings = IncrementalSettings()


class Settings(PerMethodSettings):
    dataset: str
    recipe: str
    data_root: Path | None = None
    out: str | None = None
    address: str | None = None
    base_model: str | None = None
    baseline: str | None = None

    methods: Axis[str] | None = None
    tables: Axis[str] | None = None
    folds: Axis[NonNegativeInt] | None = None
    shots: Axis[Annotated[int, Field(gt=0, le=1000)]] | None = None
    seeds: Axis[Seed]
    lam: Axis[NonNegativeFloat] | None = Field(None, alias="lambda")
    tau: Axis[PositiveFloat] | None = None

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    protocol: Literal["pop", "diam", "incremental"] = "pop"
    data: DataSettings = DataSettings()
    resources: ResourceSettings = ResourceSettings()
    search: SearchSettings = SearchSettings()
