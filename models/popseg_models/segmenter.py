"""The model that a training stage optimizes: a head, optionally preceded by a backbone and a decoder."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from popseg_models.encoders.backbones import Backbone
from popseg_models.head import EncoderOutput, Head
from popseg_models.ops.losses import Objective, Target


class Segmenter(nn.Module):
    """A backbone, a decoder and a head. A part that is None is frozen, and its output is the input."""

    def __init__(self, backbone: Backbone | None, decoder: nn.Module | None, head: Head) -> None:
        super().__init__()
        self.backbone, self.decoder, self.head = backbone, decoder, head
        self.frozen_last_stage: Callable[[Tensor], Tensor] | None = None
        """Replaces `backbone.last_stage` when a frozen ResNet is omitted."""

    def encode_images(self, inputs: Sequence[Tensor]) -> EncoderOutput:
        """Encodes `inputs`: `[pixels]`, or precomputed feature maps if `backbone` is None."""
        if self.backbone is None:
            return self.decode_maps(inputs)
        return self.decode_maps(self.backbone(inputs[0]), lambda: inputs[0])

    def decode_maps(
        self, maps: Sequence[Tensor], pixels: Callable[[], Tensor] | None = None
    ) -> EncoderOutput:
        """Runs the decoder on `maps`. If `decoder` is None, `maps[0]` is already its output."""
        last_stage = (
            self.backbone.last_stage if self.backbone and self.backbone.stages else self.frozen_last_stage
        )
        return EncoderOutput(
            maps[0] if self.decoder is None else self.decoder(maps), maps, last_stage, pixels
        )

    def forward(self, inputs: Sequence[Tensor], target: Target, objective: Objective) -> dict[str, Tensor]:
        """Returns the loss terms, because data-parallel training must compute them in `forward`."""
        return self.head.losses(self.encode_images(inputs), target, objective)
