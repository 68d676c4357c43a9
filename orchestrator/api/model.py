"""A stand-alone model: a directory of safetensors files and model.json."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from orchestrator import __version__
from orchestrator.api.classes import ModelClass
from orchestrator.config.machine import Machine, detect_machine
from orchestrator.config.settings import Precision, ResourceSettings
from orchestrator.errors import InputError
from orchestrator.evaluation.predict import Predictor
from orchestrator.experiment.external_methods import load_external_method
from orchestrator.planning.jobs import Architecture, UpdateMetadata
from orchestrator.runtime import networks
from orchestrator.runtime.device import ReportCallback, Runtime
from popseg_datasets.loading import read_image
from popseg_datasets.source import DEFAULT_SCALING, PixelScaling
from popseg_datasets.transforms import ViewTransform
from popseg_models.encoders.weights import BackboneError
from popseg_models.external.source import MethodError
from popseg_models.head import Example
from popseg_models.methods.table import ADAPT_METHOD, METHODS
from popseg_models.ops.losses import Target
from popseg_models.ops.upsampling import Grid
from popseg_models.ops.winograd import freeze_for_inference
from popseg_models.segmenter import Segmenter
from popseg_models.spec import Section

FORMAT = 1
_METADATA_FILE, _WEIGHTS_FILE = "model.json", "model.safetensors"
_OPTIONAL_KEYS = ("scaling", "support_digests", "base_settings", "origin")
_REPLAY_FILE, _SUPPORTS_FILE = "replay.safetensors", "supports.safetensors"

PathLike = str | os.PathLike[str]


class ModelOrigin(Section):
    """The trial that a model was extracted from."""

    run: str
    key: str
    """That of its scores: the `key` in trials.parquet, or the `base_score_key` for a base model."""
    dataset: str
    protocol: str
    method: str
    fold: int | None
    shot: int | None
    seed: int
    step: int | None
    scores: dict[str, float]


class ModelMetadata(Section):
    """The content of model.json."""

    classes: list[ModelClass]
    """In the order of the logits. The first is the background, if there is one."""
    hidden_background: bool = False
    """No training pixel had the first class, so it is never predicted."""
    architecture: Architecture
    additions: list[UpdateMetadata] = []  # noqa: RUF012
    scaling: PixelScaling = DEFAULT_SCALING
    """The bands and sample range of the training photos."""
    support_digests: tuple[str, ...] = ()
    """Digests of the supports that `adapt` was given, so that `evaluate` can leave them out."""
    base_settings: dict[str, Any] = {}  # noqa: RUF012
    """The settings of base training by dotted key, if they are known."""
    origin: ModelOrigin | None = None

    def choose_scaling(self, fallback: PixelScaling) -> PixelScaling:
        """Returns the scaling for new photos: the model's, with `fallback` for what that leaves open.

        `fallback.bands` takes precedence, as another sensor may store the same bands in another order.
        """
        with_range = self.scaling if self.scaling.value_range else fallback
        return replace(with_range, bands=fallback.bands or self.scaling.bands)

    @property
    def adaptable(self) -> bool:
        has_base_head = self.architecture.head.kind == METHODS[ADAPT_METHOD].base.name
        return has_base_head and not any(update.adapter for update in self.additions)


def start_local_runtime(
    report: ReportCallback = lambda *progress: None, machine: Machine | None = None
) -> tuple[Runtime, Precision]:
    machine = machine or detect_machine(ResourceSettings(), cpu_fallback=True)
    device = torch.device("cuda:0" if machine.gpus else "cpu")
    return Runtime.start(device, machine.cpus, report), "bf16" if machine.fast_bf16 else "fp32"


def check_output_directory(directory: PathLike) -> Path:
    """Returns the absolute path. Raises `InputError` if `directory` exists and is not empty."""
    path = Path(directory).expanduser().absolute()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Remove it, or change --out.")
    if not next(parent for parent in path.parents if parent.exists()).is_dir():
        raise InputError(f"{path} lies below a file. Change --out.")
    return path


@dataclass(frozen=True, eq=False)
class Model:
    metadata: ModelMetadata
    network: Segmenter
    replay: Mapping[str, Tensor] = field(default_factory=dict)
    """`features` [N, h, w, C] and `labels` [N, H, W] of some training images, which `adapt` replays."""
    supports: Mapping[str, Tensor] = field(default_factory=dict)
    """For a head that compares each query with them: `CLASS.SHOT.labels`, and `.map0` onwards."""
    training_directory: Path | None = None
    """In the cache. It holds the finished training until `save` has succeeded."""

    def __repr__(self) -> str:
        return f"Model(backbone={self.metadata.architecture.encoder.backbone!r}, classes={self.classes})"

    @property
    def classes(self) -> dict[int, str]:
        """The class names, by their value in a predicted mask."""
        return {each.value: each.name for each in self.metadata.classes[self.metadata.hidden_background :]}

    @property
    def view_transform(self) -> ViewTransform:
        return ViewTransform(**self.metadata.architecture.views.model_dump())

    @cached_property
    def predictor(self) -> Predictor:
        runtime, precision = start_local_runtime()
        freeze_for_inference(networks.move_to_device(self.network, runtime.device))
        if self.supports:
            with torch.no_grad(), runtime.autocast(precision):
                self.network.head.register(self._load_support_examples(runtime.device))
        values = [each.value for each in self.metadata.classes]
        return Predictor(
            self.network, self.view_transform, values, precision, runtime, self.metadata.hidden_background
        )

    def _load_support_examples(self, device: torch.device) -> Iterator[list[Example]]:
        assert self.network.backbone is not None
        update, align_corners = self.metadata.additions[-1], self.network.backbone.align_corners

        def load_example(prefix: str) -> Example:
            labels, *maps = (
                self.supports[name].to(device) for name in sorted(self.supports) if name.startswith(prefix)
            )
            encoded = self.network.decode_maps([values[None].float().permute(0, 3, 1, 2) for values in maps])
            return Example(encoded, Target(labels[None], Grid((len(labels), labels.shape[1]), align_corners)))

        return ([load_example(f"{c}.{shot}.") for shot in range(update.shots)] for c in range(update.classes))

    def segment(self, photo: PathLike | np.ndarray, tile: int | None = None) -> np.ndarray:
        """Returns the mask [H, W] of a file, or of RGB [H, W, 3] in uint8.

        Its values are the keys of `classes`. A file is scaled as the training photos were. An array is not.
        """
        if not isinstance(photo, np.ndarray):
            photo = read_image(
                os.fspath(photo), upright=True, scaling=self.metadata.scaling, check_range=True
            )
        if photo.dtype != np.uint8 or photo.shape[2:] != (3,) or not photo.size:
            raise InputError(
                f"Give a photo as uint8 [height, width, 3], not as {photo.dtype} {list(photo.shape)}."
            )
        return (
            self.predictor.predict_mask(photo)
            if tile is None
            else self.predictor.predict_tiled_mask(photo, tile)
        )

    def save(self, directory: PathLike) -> None:
        """Writes the model atomically. Raises `InputError` if `directory` is not empty."""
        path, backbone = check_output_directory(directory), self.network.backbone
        assert backbone is not None
        path.parent.mkdir(parents=True, exist_ok=True)
        scaling = {name: getattr(backbone, name).flatten().tolist() for name in ("mean", "std")}
        unused = {
            key
            for key in _OPTIONAL_KEYS
            if getattr(self.metadata, key) == ModelMetadata.model_fields[key].default
        }
        fields = self.metadata.model_dump(mode="json", exclude=unused)
        metadata = {"format": FORMAT, "popseg": __version__, **fields, "rgb": scaling}
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as temporary_directory:
            (staging_directory := Path(temporary_directory, "model")).mkdir()
            for name, tensors in (
                (_WEIGHTS_FILE, self.network.state_dict()),
                (_REPLAY_FILE, self.replay),
                (_SUPPORTS_FILE, self.supports),
            ):
                if tensors:
                    content = safetensors.torch.save(
                        {k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
                    )
                    (staging_directory / name).write_bytes(content)
            (staging_directory / _METADATA_FILE).write_text(
                json.dumps(metadata, indent=1, ensure_ascii=False) + "\n", "utf-8"
            )
            staging_directory.replace(path)
        if self.training_directory:
            shutil.rmtree(self.training_directory, ignore_errors=True)

    @classmethod
    def load(cls, directory: PathLike, *, method: PathLike | None = None) -> Self:
        """`method` is the file or entry point of the external method that made the model. It is executed."""
        if method:
            load_external_method(os.fspath(method))
        path = Path(directory).expanduser()
        if not (path / _METADATA_FILE).is_file():
            raise InputError(f"{path} is not a model: it has no {_METADATA_FILE}. Check the path.")
        try:
            stored = json.loads((path / _METADATA_FILE).read_bytes())
            if (format_version := int(stored.pop("format"))) > FORMAT:
                raise InputError(
                    f"{path} has model format {format_version}, and this popseg reads {FORMAT}. "
                    "Upgrade popseg."
                )
            metadata = ModelMetadata.model_validate(
                {key: value for key, value in stored.items() if key not in ("popseg", "rgb")}
            )
            network = build_untrained_network(metadata)
            network.load_state_dict(safetensors.torch.load_file(path / _WEIGHTS_FILE))
            assert network.backbone is not None
            for name in ("mean", "std"):
                getattr(network.backbone, name).copy_(torch.tensor(stored["rgb"][name]).view(3, 1, 1))
            replay = (
                safetensors.torch.load_file(path / _REPLAY_FILE) if (path / _REPLAY_FILE).exists() else {}
            )
            needs_supports = network.head.keeps_supports and metadata.additions
            supports = safetensors.torch.load_file(path / _SUPPORTS_FILE) if needs_supports else {}
        except MethodError as error:
            raise InputError(f"Cannot load {path}: {error}. Pass its file as --method FILE.") from error
        except _LOAD_ERRORS as error:
            reason = " ".join(str(error).split())[:200]
            raise InputError(
                f"{path} is damaged ({type(error).__name__}: {reason}). Copy it again."
            ) from error
        return cls(metadata, network, replay, supports)


_LOAD_ERRORS = (
    AttributeError, BackboneError, ImportError, KeyError, OSError, RuntimeError, TypeError, ValueError,
    safetensors.SafetensorError,
)  # fmt: skip


def build_untrained_network(metadata: ModelMetadata) -> Segmenter:
    """Returns the complete network, including its backbone, with random weights."""
    if len(metadata.classes) != metadata.architecture.base_classes + sum(
        update.classes for update in metadata.additions
    ):
        raise ValueError("its classes are not those of its head")
    with torch.random.fork_rng(devices=[]):
        backbone = networks.create_backbone(metadata.architecture.encoder.backbone, None)
        network = networks.assemble_segmenter(
            metadata.architecture, networks.describe_backbone(backbone, None), backbone
        )
        for update in metadata.additions:
            network.head = networks.add_novel_classes(network.head, update)
    return network.eval()
