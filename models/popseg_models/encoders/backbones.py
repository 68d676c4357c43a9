"""Backbones, which map uint8 pixels to a list of feature maps with the coarsest last."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from popseg_models.encoders.probing import build_probe_input, enter_probe_mode
from popseg_models.encoders.weights import (
    BackboneError,
    load_state_strictly,
    raise_if_mismatched,
    read_weights,
)
from popseg_models.ops.distributed import BatchDropout
from popseg_models.ops.winograd import DilatedConv3x3

_IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_DEEP_STEM_NAMES = {
    "conv1": "conv1.0",
    "bn1": "conv1.1",
    "conv2": "conv1.3",
    "bn2": "conv1.4",
    "conv3": "conv1.6",
    "bn3": "bn1",
}


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        extract_maps: Callable[[Any, Tensor], list[Tensor]],
        channels: Sequence[int],
        statistics: dict[str, Any],
        *,
        align_corners: bool = False,
        stage_channels: Sequence[int] = (),
    ) -> None:
        """Wraps `network`, which `extract_maps` runs on images normalised with `statistics` (mean and std).

        `align_corners` is true if the first cell is centred on the first pixel. Only a ResNet has
        `stage_channels`; it returns the maps of stages 2, 3 and 4 if the attribute `stages` is true.
        """
        super().__init__()
        self.network, self.extract_maps = network, extract_maps
        self.channels, self.align_corners = tuple(channels), align_corners
        self.stage_channels, self.stages = tuple(stage_channels), False
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(statistics[name]).view(3, 1, 1), persistent=False)

    @property
    def last_stage(self) -> nn.Module:
        return self.network.get_submodule("layer4")

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Returns maps [B, C, h, w]. `pixels` [B, 4, H, W] is RGB and a mask that is 0 on padding, else 1."""
        normalised = (pixels[:, :3] - self.mean) / self.std * pixels[:, 3:]
        maps = self.extract_maps(self.network, normalised.contiguous(memory_format=torch.channels_last))
        return maps if self.stages else maps[-len(self.channels) :]


def build_backbone(name: str, weights: Path | None) -> Backbone:
    """Builds `tiny`, `mit-b0` or a timm model. If `weights` is None, it is initialised randomly.

    Raises `BackboneError` if `name` is unknown, the model returns no feature maps, or `weights` does not
    match it.
    """
    if name == "tiny":
        return _build_tiny(weights)
    if name == "mit-b0":
        return _build_mit_b0(weights)
    return _build_timm_backbone(name, weights)


def wrap_backbone(network: nn.Module, *, probe_size: int = 224) -> Backbone:
    """Wraps a module that maps ImageNet-normalised images [B, 3, H, W] to one feature map or a list of them.

    One forward pass on an image of side `probe_size` finds the channel counts. It changes neither the buffers
    and modes of `network` nor the random state. Raises `BackboneError` if it fails or returns anything else.
    """
    name, images = type(network).__name__, build_probe_input(network, (probe_size, probe_size))
    try:
        with enter_probe_mode(network), torch.no_grad():
            maps = _extract_map_list(network, images)
    except Exception as error:
        raise BackboneError(f"{name} failed on an input of shape {list(images.shape)} ({error!r})") from error
    if not maps or not all(isinstance(item, Tensor) and item.ndim == 4 for item in maps):
        actual = [list(item.shape) if isinstance(item, Tensor) else type(item).__name__ for item in maps]
        raise BackboneError(f"{name} must return a feature map [B, C, h, w] or a list of them, not {actual}")
    backbone = Backbone(network, _extract_map_list, [item.shape[1] for item in maps], _IMAGENET_STATISTICS)
    backbone.training = network.training
    backbone.mean, backbone.std = backbone.mean.to(images.device), backbone.std.to(images.device)
    return backbone


def _extract_map_list(network: nn.Module, images: Tensor) -> list[Tensor]:
    output = network(images)
    return list(output) if isinstance(output, list | tuple) else [output]


def _build_tiny(weights: Path | None) -> Backbone:
    """Builds three convolutions of total stride 4, without batch norm so that CPU workers can train it."""
    layers: list[nn.Module] = []
    for channels, width, stride in [(3, 16, 2), (16, 32, 2), (32, 32, 1)]:
        convolution = nn.Conv2d(channels, width, 3, stride, padding=1)
        nn.init.kaiming_normal_(convolution.weight)
        layers += [convolution, nn.GELU()]
    network = nn.Sequential(*layers)
    if weights:
        load_state_strictly(network, read_weights(weights), weights)
    return Backbone(network, _extract_map_list, [32], _IMAGENET_STATISTICS)


def _build_timm_backbone(name: str, weights: Path | None) -> Backbone:
    import timm  # The import takes seconds, and a job that reads the feature cache does not need it.

    from popseg_models.encoders.timm_features import build_feature_extractor

    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise BackboneError(f"{name!r} is not tiny, mit-b0, or a model of timm")
    if not timm.models.is_model_in_modules(architecture, ["resnet", "vision_transformer"]):
        network, fusion, channel_count, config = build_feature_extractor(name, weights)
        return Backbone(network, fusion, [channel_count], config)

    # ResNets and plain ViTs follow the papers' definitions: dilated stages, and the final patch tokens.
    try:
        if timm.models.is_model_in_modules(architecture, ["resnet"]):
            backbone = _wrap_dilated_resnet(timm.create_model(name, num_classes=0, output_stride=8))
        else:
            backbone = _wrap_vit(
                timm.create_model(name, num_classes=0, dynamic_img_size=True, dynamic_img_pad=False)
            )
    except RuntimeError as error:
        raise BackboneError(f"timm cannot build {name!r} ({error})") from error
    if weights:
        state = {k: v for k, v in read_weights(weights).items() if not k.startswith(("fc.", "head."))}
        if "conv3.weight" in state:
            state = {convert_to_timm_name(key): value for key, value in state.items()}
        load_state_strictly(backbone.network, state, weights)
    return backbone


def convert_to_timm_name(name: str) -> str:
    """Returns timm's name for the tensor `name` of the deep-stem ResNet that POP's authors use."""
    layer, dot, rest = name.partition(".")
    return _DEEP_STEM_NAMES.get(layer, layer) + dot + rest


def _wrap_dilated_resnet(network: Any) -> Backbone:
    # timm leaves each stage's first block at the previous dilation; PSPNet dilates every block.
    for stage, dilation in ((network.layer3, 2), (network.layer4, 4)):
        for path, layer in list(stage.named_modules()):
            if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
                layer.dilation = layer.padding = (dilation, dilation)
                if layer.groups == 1 and layer.bias is None:
                    stage.set_submodule(path, DilatedConv3x3(layer.weight, dilation))
    stage_channels = [stage["num_chs"] for stage in network.feature_info[2:]]
    return Backbone(
        network,
        lambda model, x: model.forward_intermediates(x, len(stage_channels), intermediates_only=True),
        [network.num_features],
        network.pretrained_cfg,
        align_corners=True,
        stage_channels=stage_channels,
    )


def _wrap_vit(network: Any) -> Backbone:
    def extract_maps(model: Any, x: Tensor) -> list[Tensor]:
        patch_size = model.patch_embed.patch_size[0]
        grid_size = [max(1, round(side / patch_size)) for side in x.shape[-2:]]
        if (size := (grid_size[0] * patch_size, grid_size[1] * patch_size)) != x.shape[-2:]:
            x = nn.functional.interpolate(x, size, mode="bilinear")
        tokens = model.forward_features(x)[:, model.num_prefix_tokens :]
        return [tokens.unflatten(1, grid_size).permute(0, 3, 1, 2)]

    return Backbone(network, extract_maps, [network.num_features], network.pretrained_cfg)


def _build_mit_b0(weights: Path | None) -> Backbone:
    """Builds SegFormer's smallest encoder. `weights` must have the format of `nvidia/mit-b0`."""
    from transformers import SegformerConfig, SegformerModel

    config = SegformerConfig(drop_path_rate=0.1)  # The class's defaults are B0.
    if weights:
        state = {k: v for k, v in read_weights(weights).items() if not k.startswith("classifier.")}
        network, loading_info = SegformerModel.from_pretrained(
            None, config=config, state_dict=state, output_loading_info=True, ignore_mismatched_sizes=True
        )
        raise_if_mismatched(
            weights,
            missing=sorted(loading_info["missing_keys"]),
            unexpected=sorted(loading_info["unexpected_keys"]),
            misshapen=sorted(name for name, *_ in loading_info["mismatched_keys"]),
        )
    else:
        network = SegformerModel(config)
    for layer in list(network.modules()):
        if isinstance(layer, nn.LayerNorm):
            layer.eps = 1e-6
        if hasattr(layer, "drop_path"):
            layer.drop_path = BatchDropout(getattr(layer.drop_path, "drop_prob", 0.0), channels=False)

    def extract_maps(model: Any, x: Tensor) -> list[Tensor]:
        maps = []
        for stage in model.stages:
            x = stage(x)
            maps.append(x)
        return maps

    return Backbone(network.train(), extract_maps, config.hidden_sizes, _IMAGENET_STATISTICS)
