"""Components of PFENet, CANet and BAM, which segment one class in a query from masked supports."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from popseg_models.head import EncoderOutput, Example, Head, HeadInputSpec, Supports
from popseg_models.ops.distributed import BatchDropout
from popseg_models.pooling import ClassMeans, compute_masked_mean

_EPSILON = 1e-7


class SupportFeatures(NamedTuple):
    """The encoded supports of one class. Each field is [episodes, shots, ...], or empty if unused."""

    vectors: Tensor
    """The masked mean of the embedded middle stages."""
    cells: Tensor
    """The last stage's unit vectors [..., cell_count, C], which are zero outside the mask."""
    gram_matrices: Tensor
    """BAM's Gram matrices [..., C, C] of the first feature map."""


def build_conv_relu(
    in_channels: int, out_channels: int, kernel_size: int = 1, dilation: int = 1, dropout: float = 0
) -> nn.Module:
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, padding=dilation * (kernel_size // 2), dilation=dilation
    )
    return nn.Sequential(convolution, nn.ReLU(), BatchDropout(dropout, channels=True))


def build_binary_classifier(width: int, dropout: float) -> nn.Module:
    return nn.Sequential(build_conv_relu(width, width, 3, dropout=min(dropout, 0.1)), nn.Conv2d(width, 2, 1))


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(build_conv_relu(width, width, 3), build_conv_relu(width, width, 3))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


class Aspp(nn.Module):
    """Atrous spatial pyramid pooling: the global mean, a 1x1 and three dilated 3x3 branches, merged."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.pooled = build_conv_relu(width, width, dropout=dropout)
        kernels_and_dilations = [(1, 1), (3, 6), (3, 12), (3, 18)]
        self.branches = nn.ModuleList(
            build_conv_relu(width, width, *kernel_and_dilation, dropout)
            for kernel_and_dilation in kernels_and_dilations
        )
        self.merge = build_conv_relu(5 * width, width, dropout=dropout)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.pooled(x.mean((2, 3), keepdim=True)).expand(-1, -1, *x.shape[2:])
        return self.merge(torch.cat([pooled, *(branch(x) for branch in self.branches)], dim=1))


def count_middle_channels(channels: Sequence[int]) -> int:
    return sum(channels[:-1] or channels)


def concatenate_middle_stages(encoded: EncoderOutput) -> Tensor:
    """Returns a ResNet's stages 2 and 3, concatenated, or the only map of a backbone without stages."""
    return torch.cat(list(encoded.maps[:-1] or encoded.maps), dim=1)


def concatenate_vectors(maps: Tensor, vectors: Tensor, *extra_maps: Tensor) -> Tensor:
    """Concatenates `maps`, `vectors` [B or 1, C] tiled over all cells, and `extra_maps` by channel."""
    tiled = vectors[..., None, None].expand(len(maps), -1, *maps.shape[2:])
    concatenated = torch.cat([maps, *(part.to(maps.dtype) for part in (tiled, *extra_maps))], dim=1)
    return concatenated.contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def compute_masked_features(encoded: EncoderOutput, masks: Tensor) -> Tensor:
    """Returns unit vectors [B, h w, C]: the last stage, with `masks` applied to its input and output."""
    last_map = (
        encoded.last_stage(encoded.maps[-2] * masks.to(encoded.maps[-2].dtype))
        if encoded.last_stage
        else encoded.maps[-1]
    )
    return F.normalize((last_map * masks).flatten(2).mT, dim=2)


@torch.no_grad()
def compute_prior_maps(encoded: EncoderOutput, support_cells: Tensor) -> Tensor:
    """Returns PFENet's prior [B, shots, h, w].

    It is each query cell's maximum cosine with `support_cells`, min-max normalized over the image.
    """
    last_map = encoded.maps[-1]
    query_cells = encoded.get_or_compute("normalized_cells", lambda: F.normalize(last_map.flatten(2), dim=1))
    max_cosines = torch.stack(
        [(shot_cells @ query_cells).amax(1) for shot_cells in support_cells.unbind(1)], dim=1
    ).float()
    minimum, maximum = max_cosines.aminmax(dim=2, keepdim=True)
    return ((max_cosines - minimum) / (maximum - minimum + _EPSILON)).unflatten(2, last_map.shape[2:])


class MatchingHead(Head):
    """A head that runs one binary segmentation per class."""

    keeps_supports = True

    def __init__(self, input_spec: HeadInputSpec) -> None:
        super().__init__()
        self.base_classes = input_spec.base_classes
        self.class_supports: list[SupportFeatures] = []
        """The support features of each registered novel class."""

    def embed_queries(self, queries: EncoderOutput) -> Tensor:
        """Returns the embedding of `queries`, which does not depend on the class."""
        raise NotImplementedError

    def encode_supports(self, supports: EncoderOutput, masks: Tensor) -> SupportFeatures:
        """Encodes each image of `supports` under `masks` [B, 1, h, w]. Each returned field is [B, ...]."""
        raise NotImplementedError

    def compare_with_supports(
        self, queries: EncoderOutput, embedded: Tensor, support_features: SupportFeatures
    ) -> Tensor:
        """Returns logits [B, 2, h, w]. Channel 1 is the class of `support_features`, and 0 is the rest."""
        raise NotImplementedError

    def split_episode(
        self, encoded: EncoderOutput, labels: Tensor, classes: Tensor
    ) -> tuple[EncoderOutput, SupportFeatures]:
        """Returns the queries and the support features of a training batch.

        The batch holds one query for each of `classes`, followed by their supports, ordered by shot.
        """
        query_count = len(classes)
        supports = encoded[query_count:]
        pixel_masks = labels[query_count:] == classes.repeat(len(labels) // query_count - 1)[:, None, None]
        support_features = self.encode_supports(supports, _downsample_masks(pixel_masks, supports))
        return encoded[:query_count], SupportFeatures(
            *(values.unflatten(0, (-1, query_count)).transpose(0, 1) for values in support_features)
        )

    def add_classes(self, novel_count: int) -> None:
        self.requires_grad_(False)

    def register(self, supports: Supports) -> None:
        self.class_supports = []
        for channel, examples in enumerate(supports, start=self.base_classes):
            shot_features = [
                self.encode_supports(encoded, _downsample_masks(target.labels == channel, encoded))
                for encoded, target in examples
            ]
            vectors, cells, gram_matrices = (
                [values[0] for values in field_values] for field_values in zip(*shot_features, strict=True)
            )
            # A single zero vector replaces all the cells outside the mask.
            padded_cells = pad_sequence(
                [F.pad(shot_cells[shot_cells.any(1)], (0, 0, 0, 1)) for shot_cells in cells], batch_first=True
            )
            self.class_supports.append(
                SupportFeatures(
                    torch.stack(vectors)[None], padded_cells[None], torch.stack(gram_matrices)[None]
                )
            )

    def compute_margins(
        self, encoded: EncoderOutput, class_supports: Sequence[SupportFeatures], cache_key: Hashable
    ) -> list[Tensor]:
        """Returns the log odds [B, h, w] of each class in `class_supports`, cached under `cache_key`."""
        embedded = encoded.get_or_compute("embedded_queries", lambda: self.embed_queries(encoded))

        def compute_margin(support_features: SupportFeatures) -> Tensor:
            logits = self.compare_with_supports(encoded, embedded, support_features).float()
            return logits[:, 1] - logits[:, 0]

        return encoded.get_or_compute(cache_key, lambda: list(map(compute_margin, class_supports)))

    def compute_one_way_margins(self, encoded: EncoderOutput) -> Tensor | None:
        if not self.class_supports:
            return None
        return torch.stack(self.compute_margins(encoded, self.class_supports, cache_key=self), dim=1)


class GeneralizedMatchingHead(MatchingHead):
    """Also segments the base classes, using their means over the base training images as supports."""

    needs_class_means = True

    def __init__(self, input_spec: HeadInputSpec, hidden: int, support_layer: nn.Module) -> None:
        super().__init__(input_spec)
        self.support_layer = support_layer
        self.middle_means = ClassMeans(input_spec.base_classes, hidden)
        self.last_means = ClassMeans(input_spec.base_classes, input_spec.channels[-1])

    def accumulate_class_means(self, example: Example) -> None:
        encoded, target = example
        self.middle_means.accumulate_features(
            self.support_layer(concatenate_middle_stages(encoded)), target.labels
        )
        self.last_means.accumulate_features(encoded.maps[-1], target.labels)

    def compute_logits(self, encoded: EncoderOutput) -> Tensor:
        """Returns log odds, and 0 for the background: a class needs a probability above 0.5 to win."""
        means = zip(self.middle_means()[1:], F.normalize(self.last_means()[1:], dim=1), strict=True)
        base_supports = [
            SupportFeatures(vector[None, None], cell[None, None, None], build_placeholder(1))
            for vector, cell in means
        ]
        margins = [
            *self.compute_margins(encoded, base_supports, cache_key="base_margins"),
            *self.compute_margins(encoded, self.class_supports, cache_key=self),
        ]
        return torch.stack([torch.zeros_like(margins[0]), *margins], dim=1)

    def class_vectors(self) -> Tensor:
        novel_vectors = [support_features.vectors.mean(1) for support_features in self.class_supports]
        return F.normalize(torch.cat([self.middle_means(), *novel_vectors]), dim=1)


def compute_support_vectors(layer: nn.Module, supports: EncoderOutput, masks: Tensor) -> Tensor:
    """Returns the means [B, C] under `masks` of `layer` applied to the middle stages of `supports`."""
    return compute_masked_mean(layer(concatenate_middle_stages(supports)), masks)[:, 0]


def build_placeholder(image_count: int) -> Tensor:
    """Returns an empty tensor for an unused field of `SupportFeatures`."""
    return torch.empty(image_count, 0, 0)


def _downsample_masks(pixel_masks: Tensor, encoded: EncoderOutput) -> Tensor:
    return F.interpolate(
        pixel_masks[:, None].float(), encoded.maps[-1].shape[2:], mode="bilinear", align_corners=True
    )
