"""Runs a training step eagerly or, on a GPU, as a CUDA graph that has been checked against eager steps."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from orchestrator.config.settings import Execution
from orchestrator.training.step import TrainingStep, compute_losses
from popseg_models.ops.distributed import get_rank_and_world_size

MIN_COMPILED_STEPS = 5000
"""The approximate step count that amortizes compiling a base model. See docs/gpu.md.

Updates share one compilation.
"""

_CHECKED_STEP_COUNT = 2
_LOSS_TOLERANCE = 1e-3
_UPDATE_TOLERANCE = 0.05  # Of the norm of the parameters' change. Some backward kernels sum in any order.
_COMPILED_LOSS_TOLERANCE = 0.05  # Fused kernels skip roundings to bf16.
# Disables autotuning, which concurrent trials would disturb, and keeps eager mode's random numbers.
_COMPILER_OPTIONS: dict[str, Any] = {"deterministic": True, "fallback_random": True}
_MAX_COMPILED_VARIANTS = 256  # A worker may train every method of a table.

_logger = logging.getLogger(__name__)


class _EagerStep(NamedTuple):
    step_index: int
    upload_batch: Callable[[], None]
    state_before: list[Tensor]


class StepRunner:
    """Runs the steps. The first creates the optimiser's state, and the next are the graph's reference."""

    def __init__(self, step: TrainingStep, execution: Execution, step_count: int, name: str) -> None:
        self._step, self._name = step, name
        self._graph: torch.cuda.CUDAGraph | None = None
        self._references: list[_EagerStep] = []
        self._is_first_step = True
        self.is_preparing = step.runtime.on_gpu and execution != "eager"
        """True until the capture has succeeded or failed."""
        if self.is_preparing and get_rank_and_world_size()[1] > 1:
            _logger.warning("%s runs eagerly: a step with several workers is not captured.", name)
            self.is_preparing = False
        self._should_compile = execution == "compiled" or (
            execution == "auto" and step_count >= MIN_COMPILED_STEPS
        )

    @property
    def execution(self) -> Literal["eager", "graph", "compiled"]:
        if self._graph is None:
            return "eager"
        return "graph" if self._step.compute_losses is compute_losses else "compiled"

    def run_step(self, index: int, upload_batch: Callable[[], None]) -> None:
        if self.is_preparing:
            with self._step.runtime.lock_device():
                self._prepare_graph(index, upload_batch)
        self._launch_step(index, upload_batch)

    def _launch_step(self, index: int, upload_batch: Callable[[], None]) -> None:
        upload_batch()
        self._step.seed_generators(index)
        if self._graph:
            self._graph.replay()
        else:
            self._step.run_training_step()

    def _prepare_graph(self, index: int, upload_batch: Callable[[], None]) -> None:
        upload_batch()
        if self._is_first_step:
            self._is_first_step = False
            if self._should_compile:
                self._compile_losses(index)
        elif len(self._references) < _CHECKED_STEP_COUNT:
            self._references.append(_EagerStep(index, upload_batch, self._step.copy_state()))
        else:
            state = self._step.copy_state()
            if failure_reason := self._capture_graph() or self._check_graph(state):
                _logger.warning("%s runs eagerly: %s.", self._name, failure_reason)
                self._graph = None
            self._step.restore_state(state)
            self._references.clear()
            self.is_preparing = False

    def _compile_losses(self, index: int) -> None:
        """Compiles `compute_losses`, and reverts if that changes the losses or fails (no C compiler, say)."""
        step, state = self._step, self._step.copy_state()

        def compute_terms() -> Tensor:
            step.seed_generators(index)
            try:
                return step.compute_gradients()
            finally:
                step.restore_state(state)

        expected = compute_terms()
        try:
            step.compute_losses = torch.compile(compute_losses, dynamic=False, options=_COMPILER_OPTIONS)
            with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_VARIANTS):
                failure_reason = _compare_losses(compute_terms(), expected, _COMPILED_LOSS_TOLERANCE)
        except Exception as error:  # The compiler's errors have no common class.
            failure_reason = _describe_error(error)
        if failure_reason:
            _logger.warning("%s is not compiled: %s.", self._name, failure_reason)
            step.compute_losses = compute_losses

    def _capture_graph(self) -> str | None:
        """Captures the step without running a kernel. Returns the failure reason, or None on success."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # Loader threads pin memory concurrently, which the default error mode forbids.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._step.run_training_step()
        except RuntimeError as error:
            return (
                f"capturing its step as a CUDA graph failed ({_describe_error(error.__context__ or error)})"
            )
        self._graph = graph
        return None

    def _check_graph(self, last_state: list[Tensor]) -> str | None:
        """Replays each reference step from the state that it started in. Returns the first difference."""
        step, parameter_count = self._step, len(self._step.parameters)
        expected_states = [*(reference.state_before for reference in self._references[1:]), last_state]
        for (index, upload_batch, state_before), expected in zip(
            self._references, expected_states, strict=True
        ):
            step.restore_state(state_before)
            self._launch_step(index, upload_batch)
            failure_reason = _compare_losses(step.loss_history[index], expected[-1][index], _LOSS_TOLERANCE)
            error = _compute_distance(step.parameters, expected[:parameter_count])
            change = _compute_distance(state_before[:parameter_count], expected[:parameter_count])
            if not failure_reason and not error <= _UPDATE_TOLERANCE * change:
                failure_reason = f"the parameters are {error:.3g} apart, after an update of norm {change:.3g}"
            if failure_reason:
                return f"its CUDA graph differs from the eager step {index + 1} ({failure_reason})"
        return None


def _compare_losses(actual: Tensor, expected: Tensor, tolerance: float) -> str | None:
    if (actual - expected).abs().sum() <= tolerance * expected.abs().sum():
        return None
    return f"the loss terms are {actual.tolist()}, expected {expected.tolist()}"


@torch.no_grad()
def _compute_distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    return torch.nn.utils.get_total_norm([a - b for a, b in zip(first, second, strict=True)]).item()


def _describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
