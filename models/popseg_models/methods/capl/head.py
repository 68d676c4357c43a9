"""Context-Aware Prototype Learning (Tian et al., CVPR 2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from popseg_models.head import EncoderOutput, Head, HeadInputSpec, Supports
from popseg_models.ops import losses
from popseg_models.ops.distributed import BatchDropout
from popseg_models.ops.losses import Objective, Target
from popseg_models.pooling import compute_masked_sums, compute_means, cosines, disable_autocast, pooled_sums

_LOGIT_SCALE = 10
_AUXILIARY_WIDTH = 256


def enrich_with_query(f: Tensor, prototypes: Tensor) -> Tensor:
    """Returns D = w q + (1 - w) P, of shape [B, K, C].

    q is the attention-weighted mean of the query features `f` for each of the `prototypes` P, and w is the
    rectified cosine between q and P.
    """
    attention = (_LOGIT_SCALE * cosines(f, prototypes)).flatten(2).softmax(2).unflatten(2, f.shape[2:])
    q, _ = compute_masked_sums(f, attention)
    w = F.cosine_similarity(q, prototypes[None], dim=2).relu()[..., None]
    return w * q + (1 - w) * prototypes


def draw_fake_novel_classes(is_present: Tensor) -> Tensor:
    """Returns a mask that selects a random half, rounded down, of the classes in `is_present`."""
    rank = (
        torch.rand(len(is_present), device=is_present.device).masked_fill(~is_present, 2).argsort().argsort()
    )
    return rank < is_present.sum() // 2


class CaplHead(Head):
    """As in the authors' code, novel prototypes exist during base training and act as negatives."""

    registered: Tensor
    """The support-enriched prototypes S [K, C]. It is empty before the update."""

    def __init__(self, input_spec: HeadInputSpec, *, dropout: float, auxiliary: float) -> None:
        super().__init__()
        width, class_count = input_spec.width, input_spec.base_classes + input_spec.novel_classes
        self.base_classes, self.auxiliary_weight = input_spec.base_classes, auxiliary
        self.embed = nn.Sequential(BatchDropout(dropout, channels=True), nn.Conv2d(width, width, 1))
        self.prototypes = nn.Parameter(torch.randn(class_count, width))
        self.gate = nn.Sequential(nn.Linear(2 * width, width, bias=False), nn.ReLU(), nn.Linear(width, 1))
        self.register_buffer("registered", torch.zeros(0, width))
        if auxiliary:
            self.auxiliary_prototypes = nn.Parameter(torch.randn(class_count, _AUXILIARY_WIDTH))
            self.auxiliary = nn.Sequential(
                nn.Conv2d(input_spec.channels[-2:][0], _AUXILIARY_WIDTH, 3, padding=1, bias=False),
                nn.BatchNorm2d(_AUXILIARY_WIDTH),
                nn.ReLU(),
                BatchDropout(dropout, channels=True),
                nn.Conv2d(_AUXILIARY_WIDTH, _AUXILIARY_WIDTH, 1),
            )

    def enrich_with_supports(self, unit_prototypes: Tensor, means: Tensor) -> Tensor:
        """Returns g P + (1 - g) m for `unit_prototypes` P and `means` m, with one gate g per class."""
        with disable_autocast(unit_prototypes):
            g = self.gate(torch.cat([unit_prototypes, means], dim=1)).sigmoid()
        return g * unit_prototypes + (1 - g) * means

    def _compute_enriched_logits(self, f: Tensor, prototypes: Tensor) -> Tensor:
        enrichment = enrich_with_query(f, self.prototypes[: self.base_classes])
        return _LOGIT_SCALE * cosines(
            f, prototypes + F.pad(enrichment, (0, 0, 0, len(prototypes) - self.base_classes))
        )

    def losses(self, encoded: EncoderOutput, target: Target, objective: Objective) -> dict[str, Tensor]:
        """Treats the batch's second half as supports, and half of the classes in it as novel."""
        f, query_count = self.embed(encoded.features), len(encoded.features) // 2
        unit_prototypes = F.normalize(self.prototypes, dim=1)
        sums, areas = pooled_sums(
            [(F.normalize(f[query_count:].float(), dim=1), target.labels[query_count:])], len(unit_prototypes)
        )
        means, is_present = compute_means(sums, areas), areas[:, 0] > 0
        is_fake_novel = F.pad(draw_fake_novel_classes(is_present[1:]), (1, 0))
        is_context = is_present & ~is_fake_novel
        is_context[0] &= torch.rand((), device=f.device) < 0.5
        prototypes = torch.where(
            is_context[:, None], self.enrich_with_supports(unit_prototypes, means), unit_prototypes
        )
        prototypes = torch.where(is_fake_novel[:, None], means, prototypes)

        terms = {
            "cross_entropy": (0.5, _LOGIT_SCALE * cosines(f, prototypes)),
            "enriched": (0.5, self._compute_enriched_logits(f, prototypes)),
        }
        if self.auxiliary_weight:
            logits = _LOGIT_SCALE * cosines(self.auxiliary(encoded.maps[-2:][0]), self.auxiliary_prototypes)
            terms["auxiliary"] = self.auxiliary_weight, logits
        return {
            name: weight * losses.compute_cross_entropy(logits, target.grid_labels, target.grid, objective)
            for name, (weight, logits) in terms.items()
        }

    def add_classes(self, novel_count: int) -> None:
        self.requires_grad_(False)
        self.registered = self.registered.new_zeros(self.base_classes + novel_count, self.registered.shape[1])

    def register(self, supports: Supports) -> None:
        base_count, contexts = self.base_classes, []
        for channel, examples in enumerate(supports, start=base_count):
            pairs = [(self.embed(encoded.features), target.labels) for encoded, target in examples]
            sums, areas = pooled_sums(pairs, len(self.registered))
            means = compute_means(sums, areas)
            self.registered[channel] = F.normalize(means[channel], dim=0)
            contexts.append(
                torch.where(areas[:base_count] > 0, means[:base_count], self.prototypes[:base_count])
            )
        unit_prototypes, context = (
            F.normalize(vectors, dim=1)
            for vectors in (self.prototypes[:base_count], torch.stack(contexts).mean(0))
        )
        self.registered[:base_count] = F.normalize(self.enrich_with_supports(unit_prototypes, context), dim=1)

    def class_vectors(self) -> Tensor:
        return self.registered if len(self.registered) else F.normalize(self.prototypes[: self.base_classes])

    def compute_logits(self, encoded: EncoderOutput) -> Tensor:
        embedded = encoded.get_or_compute("embedded_features", lambda: self.embed(encoded.features))
        return self._compute_enriched_logits(embedded, self.class_vectors())


build = CaplHead
