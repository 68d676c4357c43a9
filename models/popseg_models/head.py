"""The interface that a method implements: `Head`, and the types of its inputs.

A method's `head.py` defines one of two factories, each a function or a class, and its `spec.py` names it:

- `build(input_spec, **options)` returns an untrained head for base training.
- `adapt(base, novel_count, shot_count, **options)` takes a copy of another method's trained head, and
  returns a head with `novel_count` novel classes. It replaces `Head.add_classes`.

popseg calls the hooks of `Head` in this order. A head overrides only those that its method needs.

1. Base training: `losses` at every step, then `accumulate_class_means` if `needs_class_means` is set.
2. Novel update: `add_classes` or `adapt`, followed by either
   - with gradients: `losses` at every step; or
   - without gradients: `survey`, then `register`.
3. Inference: `predict`, which by default calls `compute_logits`, which by default calls `forward`.

Tensor shapes: B is the batch size, C the feature width and K the class count. H and W are in pixels. h and w
are in cells, the spatial positions of a feature map. A label is the index of a logit channel, or `IGNORE`.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from popseg_models.ops.losses import Objective, Target
from popseg_models.ops.upsampling import Grid


class _CacheMixin:
    cache: dict[Hashable, object]

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns the value cached under `key`. On a cache miss, stores and returns `compute()`.

        All heads of one base model share the cache, so `key` must identify everything that the value
        depends on and that can differ between them. Callers must not modify the value in place.
        """
        if key not in self.cache:
            self.cache[key] = compute()
        return cast(T, self.cache[key])


@dataclass(frozen=True)
class EncoderOutput(_CacheMixin):
    """The backbone's and the decoder's outputs for a batch of images."""

    features: Tensor
    """The decoder's output [B, C, h, w]."""
    maps: Sequence[Tensor] = ()
    """The backbone's feature maps. With `encoder.stages`, they are a ResNet's stages 2, 3 and 4."""
    last_stage: Callable[[Tensor], Tensor] | None = None
    """Computes `maps[-1]` from `maps[-2]`. It is None if the backbone does not return stages."""
    pixels: Callable[[], Tensor] | None = None
    """Loads the backbone's input [B, 4, H, W], with RGB in 0 to 255 first. Rely on it only at inference."""
    cache: dict[Hashable, object] = field(default_factory=dict)
    """The storage of `get_or_compute`, shared by the heads that are evaluated on this batch."""

    def __getitem__(self, image_slice: slice) -> EncoderOutput:
        """Returns the images in `image_slice`, without `pixels` and with an empty cache."""
        maps = [feature_map[image_slice] for feature_map in self.maps]
        return replace(self, features=self.features[image_slice], maps=maps, pixels=None, cache={})


class Example(NamedTuple):
    """One labelled image without augmentation, as a batch of size 1."""

    encoded: EncoderOutput
    target: Target


Supports = Iterable[Sequence[Example]]
"""One sequence of support examples per novel class, in channel order. It is lazy: iterate over it once."""


@dataclass(frozen=True)
class BaseImages(_CacheMixin):
    """The base training images with their base training labels, which do not show the novel classes."""

    count: int
    """The number of images that `load_images` can return."""
    load_images: Callable[[int], Iterable[tuple[Tensor, Tensor]]]
    """Takes an image count, and yields that many images in a fixed pseudorandom order.

    Each item is the backbone's last feature map [1, C, h, w] and the labels [1, H, W].
    """
    cache: dict[Hashable, object]
    """The storage of `get_or_compute`, shared by the updates of one base model."""
    has_background: bool = True
    """False if the dataset has no background class, so that label 0 marks only pixels of novel classes."""


@dataclass(frozen=True)
class HeadInputSpec:
    """The sizes that a head is built from. A method's options are separate keyword arguments of `build`."""

    width: int
    """The channel count C of `EncoderOutput.features`."""
    channels: Sequence[int]
    """The channel count of each of `EncoderOutput.maps`."""
    base_classes: int
    """The number of base classes, including the background."""
    novel_classes: int
    """The number of novel classes that the benchmark will add."""
    default_hidden: int
    """The hidden width of a head whose `hidden` option is None. It is the `encoder.width` setting."""
    align_corners: bool = False
    """The `align_corners` argument for bilinear upsampling of this encoder's feature maps."""
    shots: int = 1
    """The number of supports per query in a training episode."""
    parent: Head | None = None
    """The trained head that this head extends, such as BAM's base learner."""


class Head(nn.Module):
    """Maps encoder outputs to classes.

    Channel 0 is the background. The other base classes follow, and then any novel classes. Only parameters
    and buffers are saved, so keep all learned state in them unless `keeps_supports` is set.
    """

    needs_class_means = False
    """If true, base training ends by passing every training image to `accumulate_class_means`."""
    keeps_supports = False
    """If true, the state from `register` is not saved, and `register` runs whenever the head is loaded.

    Set it if that state is too large to store for every trial. `survey` is then not called.
    """
    input_spec: HeadInputSpec
    """The argument of `build`. popseg sets it after construction, so that `adapt` can read it from `base`."""

    def losses(self, encoded: EncoderOutput, target: Target, objective: Objective) -> dict[str, Tensor]:
        """Returns the scalar loss terms of one training batch by name, each multiplied by its weight.

        The training loop minimizes their sum and logs each term. `objective` holds the loss settings.
        """
        raise NotImplementedError

    def accumulate_class_means(self, example: Example) -> None:
        """Adds one base training image to the per-class feature means, without gradients.

        It is called only if `needs_class_means` is set.
        """
        raise NotImplementedError

    def add_classes(self, novel_count: int) -> None:
        """Appends `novel_count` untrained classes in place, and freezes what the update must not change.

        It is called on a copy of the trained head, and again before a saved update is loaded. It must
        therefore give every parameter and buffer its final shape.
        """
        raise NotImplementedError

    def survey(self, images: BaseImages) -> None:
        """Reads the base training `images` before `register`, without gradients. The default does nothing.

        Override it if the update learns from these images as well as from the supports.
        """

    def register(self, supports: Supports) -> None:
        """Learns the novel classes from `supports`, in evaluation mode and under `torch.no_grad`.

        It must write its results to buffers, unless `keeps_supports` is set.
        """
        raise NotImplementedError

    def compute_logits(self, encoded: EncoderOutput) -> Tensor:
        """Returns fp32 logits [B, K, h, w]. The default calls `forward(encoded.features)`.

        Override it instead of `forward` if the head reads another field of `encoded`.
        """
        return self(encoded.features)

    def predict(self, encoded: EncoderOutput, grids: Sequence[Grid], class_ids: Tensor) -> list[Tensor]:
        """Returns one mask [H, W] per image, with `class_ids[k]` at the pixels assigned to channel k.

        `grids` holds each image's output pixels. The default takes the argmax of the upsampled logits.
        Override it only for another decision rule: a head that does so cannot be exported to ONNX.
        """
        batch_logits = self.compute_logits(encoded)
        return [grid.argmax(logits, class_ids) for grid, logits in zip(grids, batch_logits, strict=True)]

    def compute_one_way_margins(self, encoded: EncoderOutput) -> Tensor | None:
        """Returns margins [B, novel_count, h, w], or None (the default) to skip the one-way metric.

        A margin is positive where the head predicts that class in a binary task against all other pixels.
        Heads that train on episodes override it.
        """
        return None

    def class_vectors(self) -> Tensor:
        """Returns each class's unit vector in feature space [K, C], or zeros for a class without one."""
        raise NotImplementedError


def draw_orthonormal_rows(row_count: int, width: int) -> Tensor:
    """Returns random orthonormal rows [row_count, width]: Gram-Schmidt, computed as a QR decomposition."""
    q, r = torch.linalg.qr(torch.randn(width, row_count, dtype=torch.float64))
    return (q * r.diagonal().sign()).T.float().contiguous()
