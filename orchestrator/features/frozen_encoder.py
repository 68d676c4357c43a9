"""The frozen layers that precede the layers that a stage trains or scores."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.config.settings import Precision
from orchestrator.planning.jobs import BaseJob
from orchestrator.runtime.device import Runtime
from orchestrator.runtime.networks import build_initial_backbone, move_to_device
from orchestrator.runtime.workspace import Workspace
from popseg_datasets.index import Split
from popseg_datasets.transforms import ViewId, ViewTransform, render_view
from popseg_models.ops.winograd import freeze_for_inference
from popseg_models.segmenter import Segmenter

GPU_BATCH_SIZE = 16


class EncodedView(NamedTuple):
    """A view's pixels or feature maps, each [h, w, C], and its class ids, all in host memory."""

    maps: list[Tensor]
    labels: np.ndarray


type LoadViews = Callable[[Sequence[ViewId]], list[EncodedView]]


def build_view_transform(job: BaseJob) -> ViewTransform:
    return ViewTransform(**job.views.model_dump())


def load_pixel_view(split: Split, view: ViewId, shape: ViewTransform) -> EncodedView:
    pixels, labels = render_view(split, view, shape)
    return EncodedView([torch.from_numpy(pixels)], labels)


def load_pixel_views(
    split: Split, view_transform: ViewTransform, views: Sequence[ViewId]
) -> list[EncodedView]:
    return [load_pixel_view(split, view, view_transform) for view in views]


def convert_to_precision(inputs: Sequence[Tensor], precision: Precision) -> list[Tensor]:
    """Casts bf16 feature maps to float32 if `precision` is fp32. Pixels remain uint8."""
    return [x.float() if precision == "fp32" and x.is_floating_point() else x for x in inputs]


def stack_views(loaded_views: Sequence[EncodedView], precision: Precision, runtime: Runtime) -> list[Tensor]:
    """Returns the maps of `loaded_views` as channels-last batches [B, C, h, w] on the device."""
    batches = [
        torch.stack([runtime.move_to_device(values) for values in maps]).permute(0, 3, 1, 2)
        for maps in zip(*(view.maps for view in loaded_views), strict=True)
    ]
    return convert_to_precision(batches, precision)


def build_decoding_loader(
    load_views: LoadViews, decoder: nn.Module, precision: Precision, runtime: Runtime
) -> LoadViews:
    """Returns a loader of `decoder`'s features. Views are decoded singly, so batching changes no value."""

    def decode_view(view: EncodedView) -> EncodedView:
        with runtime.lock_device(), torch.no_grad(), runtime.autocast(precision):
            features = decoder(stack_views([view], precision, runtime))
            return EncodedView([features[0].permute(1, 2, 0).cpu()], view.labels)

    return lambda views: [decode_view(view) for view in load_views(views)]


@dataclass
class FrozenEncoder:
    job: BaseJob
    runtime: Runtime
    key: str
    """The key of this encoder's feature cache."""
    build: Callable[[], Sequence[nn.Module]]
    """Builds the layers on first use, so a job whose views are all cached loads no backbone."""
    _layers: Sequence[nn.Module] | None = None
    _build_lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def batch_size(self) -> int:
        """The size of every batch, fixed because rounding can depend on it. On a CPU, 1 is no slower."""
        return GPU_BATCH_SIZE if self.runtime.on_gpu and self.job.views.fit != "short-side" else 1

    def split_into_batches(self, views: Sequence[ViewId]) -> list[Sequence[ViewId]]:
        return list(itertools.batched(views, self.batch_size, strict=False))

    def encode_pixels(self, pixels: Tensor) -> list[Tensor]:
        """Returns the feature maps [B, C, h, w] of `pixels` in bf16, the feature cache's data type."""
        with self._build_lock:
            if self._layers is None:
                self._layers = [
                    freeze_for_inference(move_to_device(layer, self.runtime.device)) for layer in self.build()
                ]
        backbone, *decoder = self._layers
        with torch.no_grad(), self.runtime.autocast(self.job.precision):
            maps = backbone(pixels)
            return [values.bfloat16() for values in ([decoder[0](maps)] if decoder else maps)]

    def encode_views(self, split: Split, views: Sequence[ViewId]) -> list[EncodedView]:
        """Returns the encoded `views`, which must be one batch of `split_into_batches`."""
        loaded_views = load_pixel_views(split, build_view_transform(self.job), views)
        padded_views = loaded_views + loaded_views[:1] * (self.batch_size - len(loaded_views))
        pixels = self.runtime.pin_memory(torch.stack([view.maps[0] for view in padded_views]))
        with self.runtime.lock_device():
            maps = [
                self.runtime.copy_to_host(values[: len(loaded_views)].permute(0, 2, 3, 1)).contiguous()
                for values in self.encode_pixels(self.runtime.move_to_device(pixels).permute(0, 3, 1, 2))
            ]
        return [
            EncodedView([values[i] for values in maps], view.labels) for i, view in enumerate(loaded_views)
        ]


def build_frozen_encoder(
    job: BaseJob, model: Segmenter, workspace: Workspace, runtime: Runtime, *, with_decoder: bool = False
) -> FrozenEncoder:
    """Returns an encoder of the backbone, plus the decoder if `with_decoder` and the backbone was trained."""

    def build_layers() -> list[nn.Module]:
        if job.encoder.frozen:
            return [build_initial_backbone(job, workspace.backbone)]
        return [
            module
            for module in (model.backbone, model.decoder if with_decoder else None)
            if module is not None
        ]

    return FrozenEncoder(
        job, runtime, workspace.compute_cache_key(job, with_decoder=with_decoder), build_layers
    )
