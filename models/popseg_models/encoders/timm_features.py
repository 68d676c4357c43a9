"""One feature map, of stride 16 or finer, from any timm model that supports `features_only`."""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from timm.models._features import FeatureGetterNet
from torch import Tensor, nn

from popseg_models.encoders.probing import build_probe_input, enter_probe_mode, freeze_unused_parameters
from popseg_models.encoders.weights import BackboneError, load_state_strictly, read_weights

MAX_STRIDE = 16

# Constructor arguments with which a transformer that is otherwise of fixed size accepts any input size.
_DYNAMIC_SIZE_OPTIONS = {"dynamic_img_size": True, "strict_img_size": False}
# In units of the coarsest stride. The second allows for unpadded convolutions, as in Inception.
_MIN_CELL_COUNTS = (2, 4)
# Coprime and odd, so that a model that divides its maps into windows of a fixed size fails the probe.
_PROBE_CELL_COUNTS = (7, 5)


@dataclass(frozen=True)
class StageFusion:
    """Runs a timm feature extractor and concatenates some of its stages on one grid."""

    stage_indices: tuple[int, ...]
    """The extractor's outputs to concatenate, finest first."""
    channels_last: bool
    """Whether the extractor returns [B, h, w, C]."""
    size_multiple: int
    min_size: int = 1
    fixed_size: tuple[int, int] | None = None

    def compute_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the size that an image is resized to. Padding or cropping would shift the grid."""
        height, width = (
            max(math.ceil(side / self.size_multiple) * self.size_multiple, self.min_size)
            for side in (height, width)
        )
        return self.fixed_size or (height, width)

    def __call__(self, network: nn.Module, images: Tensor) -> list[Tensor]:
        height, width = images.shape[-2:]
        outputs = network(_resize_maps(images, self.compute_input_size(height, width)))
        stages = [outputs[index] for index in self.stage_indices]
        if self.channels_last:
            stages = [stage.permute(0, 3, 1, 2) for stage in stages]
        grid_size = (
            max(stages[0].shape[2], math.ceil(height / MAX_STRIDE)),
            max(stages[0].shape[3], math.ceil(width / MAX_STRIDE)),
        )
        return [torch.cat([_resize_maps(_normalise_cells(stage), grid_size) for stage in stages], dim=1)]


class FeatureExtractor(NamedTuple):
    network: nn.Module
    fusion: StageFusion
    channel_count: int
    pretrained_config: dict[str, Any]


def build_feature_extractor(name: str, weights: Path | None) -> FeatureExtractor:
    """Builds the timm model `name` without its classifier, and loads `weights` if it is given.

    Raises `BackboneError` if the model returns no feature maps or `weights` does not match it.
    """
    try:
        classifier = _build_reference_classifier(name)
        network = _build_feature_network(name, classifier)
    except Exception as error:  # timm's constructors raise many types, AssertionError among them.
        raise BackboneError(f"timm cannot build feature maps for {name!r} ({error!r})") from error
    if weights:
        load_state_strictly(network, _convert_checkpoint(read_weights(weights), classifier, network), weights)

    last_error = None
    for fusion, probe_sizes in _generate_candidates(network, classifier):
        try:
            with enter_probe_mode(network), torch.enable_grad():
                for size in probe_sizes:
                    (features,) = fusion(network, build_probe_input(network, size))
        except Exception as error:  # The type of a size error depends on the model.
            last_error = error
        else:
            freeze_unused_parameters(network, features)
            return FeatureExtractor(network, fusion, features.shape[1], classifier.pretrained_cfg)
    raise BackboneError(f"{name!r} returns no feature maps [B, C, h, w] ({last_error!r})") from last_error


def _resize_maps(maps: Tensor, size: tuple[int, int]) -> Tensor:
    return maps if maps.shape[-2:] == size else F.interpolate(maps, size, mode="bilinear")


def _normalise_cells(maps: Tensor) -> Tensor:
    """Scales each cell to a root mean square of 1. The scales of raw stages can differ a hundredfold."""
    return (F.normalize(maps.float(), dim=1) * math.sqrt(maps.shape[1])).to(maps.dtype)


def _build_reference_classifier(name: str) -> Any:
    """Returns the complete model, for its configuration and its tensor names. Its values are never read."""
    with torch.random.fork_rng(devices=[]):
        # A constructor that reads a tensor's value fails on the meta device, which allocates no memory.
        with suppress(RuntimeError), torch.device("meta"):
            return timm.create_model(name)
        return timm.create_model(name)


def _select_dynamic_size_options(classifier: nn.Module) -> dict[str, Any]:
    constructors = [vars(cls)["__init__"] for cls in type(classifier).__mro__ if "__init__" in vars(cls)]
    parameters = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    return {name: value for name, value in _DYNAMIC_SIZE_OPTIONS.items() if name in parameters}


def _build_feature_network(name: str, classifier: Any) -> Any:
    options = _select_dynamic_size_options(classifier)
    stage_info = getattr(classifier, "feature_info", [])
    strides = {stage["reduction"] for stage in getattr(stage_info, "info", stage_info)}
    if len(strides) == 1 and hasattr(classifier, "forward_intermediates"):
        # `features_only` would remove the final norm, whose learnt scales suppress outlier channels.
        return FeatureGetterNet(timm.create_model(name, **options), out_indices=1, norm=True)
    return timm.create_model(name, features_only=True, **options)


def _generate_candidates(
    network: Any, classifier: Any
) -> Iterator[tuple[StageFusion, list[tuple[int, int]]]]:
    """Yields the resizing policies to try, least restrictive first, each with its probe sizes."""
    strides = network.feature_info.reduction()
    fine_index = max(index for index, stride in enumerate(strides) if stride <= max(MAX_STRIDE, strides[0]))
    stride, config = strides[-1], classifier.pretrained_cfg
    fusion = StageFusion(
        stage_indices=tuple(sorted({fine_index, len(strides) - 1})),
        channels_last=getattr(network, "output_fmt", None) == "NHWC",
        size_multiple=stride,
    )
    if not config.get("fixed_input_size") or _select_dynamic_size_options(classifier):
        row_count, column_count = _PROBE_CELL_COUNTS
        for cell_count in _MIN_CELL_COUNTS:
            min_size = cell_count * stride
            probe_sizes = [(min_size, min_size + stride), (row_count * stride, column_count * stride)]
            yield replace(fusion, min_size=min_size), probe_sizes
    _, height, width = config["input_size"]
    yield replace(fusion, fixed_size=(height, width)), [(height, width)]


def _flatten_name(name: str) -> str:
    """Returns a key that is equal for a tensor's name in a classifier and in its feature extractor."""
    return name.replace(".", "_").removeprefix("model_").removeprefix("body_")


def _convert_checkpoint(
    state: Mapping[str, Tensor], classifier: Any, network: nn.Module
) -> dict[str, Tensor]:
    """Renames the tensors of `classifier` in `state` for `network`, and drops those that `network` pruned.

    A tensor that belongs to neither keeps its name, so that strict loading reports it.
    """
    network_names = {_flatten_name(name): name for name in network.state_dict()}
    # Older checkpoints also store the buffers that are no longer persistent.
    classifier_names = {*classifier.state_dict(), *dict(classifier.named_buffers())}
    head_names = classifier.pretrained_cfg.get("classifier") or ()
    head_prefixes = tuple(
        f"{name}." for name in ([head_names] if isinstance(head_names, str) else head_names)
    )

    def rename_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            network_names.get(_flatten_name(name), name): tensor
            for name, tensor in tensors.items()
            if _flatten_name(name) in network_names
            or not (name in classifier_names or name.startswith(head_prefixes))
        }

    converted = rename_tensors(state)
    upgrade_state = getattr(inspect.getmodule(classifier), "checkpoint_filter_fn", None)
    if upgrade_state and converted.keys() - set(network_names.values()):
        # timm upgrades older layouts on load. If it fails, strict loading reports the original names.
        with suppress(Exception):
            return rename_tensors(upgrade_state(dict(state), classifier))
    return converted
