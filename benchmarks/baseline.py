"""Times the baseline, which computes each step as POP's release does.

Its inputs are already on the device, and it does not validate between epochs. Both reduce its time.
On a GPU, each benchmark takes the faster of the release's fp32 and fp16.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import literal
from benchmarks.case import BenchmarkCase, Timing
from benchmarks.product import count_update_images
from orchestrator.runtime.networks import build_base_model
from popseg_models.ops.winograd import DilatedConv3x3

_VALIDATION_BATCH_SIZE = 16


def _build_model(case: BenchmarkCase, *, updated: bool) -> Any:
    job = case.short_plan.bases[0]
    model = build_base_model(job, case.workspace.backbone)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, DilatedConv3x3):
            width, channels, *_ = layer.weight.shape
            model.set_submodule(
                path, nn.Conv2d(channels, width, 3, 1, layer.dilation, layer.dilation, bias=False)
            )
    if updated:
        model.requires_grad_(False).eval().head.add_classes(len(job.novel))
    case.start_runtime()
    return model.to(case.device)


def _compute_logits(model: Any, images: Tensor) -> Tensor:
    return literal.compute_pop_logits(
        model.head,
        literal.run_pyramid_decoder(model.decoder, model.backbone.network.forward_features(images)),
    )


def _generate_images(case: BenchmarkCase, image_count: int) -> Tensor:
    size = case.short_plan.bases[0].views.size
    return torch.randn(image_count, 3, size, size, device=case.device)


def _time_fastest_precision(
    case: BenchmarkCase, function: Callable[[torch.autocast], object], *, cpu_bf16: bool
) -> float:
    dtype, choices = (torch.float16, [False, True]) if case.on_gpu else (torch.bfloat16, [cpu_bf16])
    torch.backends.cudnn.benchmark = True
    return min(
        case.time_call(partial(function, torch.autocast(case.device.type, dtype, enabled)))
        for enabled in choices
    )


def _time_training_step(
    case: BenchmarkCase, model: Any, batch_size: int, *, mixed: bool, relabel: bool
) -> float:
    images, base_classes = _generate_images(case, batch_size), len(case.short_plan.bases[0].fold.base)
    labels = torch.randint(base_classes, images[:, 0].shape, device=case.device)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, 0.001, momentum=0.9, weight_decay=1e-4)
    pair_count = batch_size // 2

    def run_step(autocast: torch.autocast) -> float:
        with autocast:
            logits = _compute_logits(model, images)
        targets = labels
        if relabel:
            targets = torch.cat(
                [
                    labels[:pair_count],
                    literal.relabel_background(logits[pair_count:], labels[pair_count:], base_classes),
                ]
            )
        loss = literal.compute_cross_entropy(logits, targets) + 10 * literal.compute_orthogonality_loss(
            model.head
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 5)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return _time_fastest_precision(case, run_step, cpu_bf16=mixed)


def time_base_step(case: BenchmarkCase) -> Timing:
    job, model = case.short_plan.bases[0], _build_model(case, updated=False)
    mixed = job.precision == "bf16"
    return Timing(_time_training_step(case, model, job.training.batch_size, mixed=mixed, relabel=False))


def time_novel_grid(case: BenchmarkCase) -> Timing:
    batch_size = case.short_update.batch_size
    per_step = _time_training_step(
        case, _build_model(case, updated=True), batch_size, mixed=False, relabel=True
    )
    return Timing(per_step / batch_size * count_update_images(case))


@torch.no_grad()
def _predict_mask(model: Any, image: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    logits = literal.upsample_logits(_compute_logits(model, image), [max(shape)] * 2)
    return logits[0].cpu().numpy().argmax(0)[: shape[0], : shape[1]]


def time_evaluate_grid(case: BenchmarkCase) -> Timing:
    """Returns the projected evaluation time of the grid, with one full forward pass per head and image."""
    per_image = _time_batched_validation(case) if case.on_gpu else _time_evaluation_script(case)
    return Timing(per_image * len(case.full_plan.updates) * case.experiment.dataset_spec.sizes[1])


@torch.no_grad()
def _time_batched_validation(case: BenchmarkCase) -> float:
    """Returns seconds per image for the release's faster GPU path, which scores batches at the input size."""
    model, images = _build_model(case, updated=True), _generate_images(case, _VALIDATION_BATCH_SIZE)
    class_count = case.short_plan.bases[0].class_count
    truth = torch.randint(class_count, images[:, 0].shape, device=case.device)

    def score_images(autocast: torch.autocast) -> list[Tensor]:
        with autocast:
            logits = _compute_logits(model, images)
        predicted = literal.upsample_logits(logits, truth.shape[1:]).argmax(1)
        return [
            ids.histc(class_count, 0, class_count - 1)
            for ids in (predicted[predicted == truth], predicted, truth)
        ]

    return _time_fastest_precision(case, score_images, cpu_bf16=False) / len(images)


def _time_evaluation_script(case: BenchmarkCase) -> float:
    model, image, class_count = (
        _build_model(case, updated=True),
        _generate_images(case, 1),
        case.short_plan.bases[0].class_count,
    )
    truth = case.workspace.index.val.read_labels(0).astype(np.int64)

    def score_images() -> np.ndarray:
        return np.bincount(
            (truth * class_count + _predict_mask(model, image, truth.shape)).ravel(), minlength=class_count**2
        )

    return case.time_call(score_images)


def time_predict(case: BenchmarkCase) -> Timing:
    model, size = _build_model(case, updated=True), case.short_plan.bases[0].views.size

    def write_mask() -> None:
        original: Any = cv2.imread(case.workspace.index.val.samples[0].image)
        factor = size / max(original.shape)
        resized = torch.from_numpy(cv2.resize(original, None, fx=factor, fy=factor)).permute(2, 0, 1)
        padding = (0, size - resized.shape[2], 0, size - resized.shape[1])
        image = nn.functional.pad((resized[None] / 255 - 0.45) / 0.225, padding).contiguous().to(case.device)
        mask = _predict_mask(model, image, original.shape[:2]).astype(np.uint8)
        cv2.imwrite(str(case.workspace.cache_directory.parent / "mask.png"), mask)

    return Timing(case.time_call(write_mask))
