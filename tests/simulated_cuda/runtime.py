"""Replacements for the parts of `torch.cuda` and autograd that call the NVIDIA driver."""

import contextlib
import functools
import threading
from unittest.mock import patch

import torch
import torch._dynamo  # Before the patches: its table of rules must hold the real `torch.cuda`.
from torch.utils._pytree import tree_leaves, tree_map

from tests.simulated_cuda.tensors import DeviceMode, Trace, record_synchronization, thread_state

_MEMORY_BYTES = 24 * 10**9
_patches = contextlib.ExitStack()


class Event:
    def synchronize(self):
        """Records no synchronisation, because waiting for an earlier upload does not drain the stream."""


class Stream:
    def record_event(self):
        return Event()


class Graph:
    """Like a CUDA graph, it fixes every address, shape and scalar argument. A capture changes no tensor."""

    def __init__(self):
        self._operations = []
        self._saved_storages = {}

    def record_operation(self, function, args, kwargs):
        inputs = tree_map(_alias_tensor, (args, kwargs))
        for tensor in _list_tensors(inputs):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._saved_storages:
                self._saved_storages[storage.data_ptr()] = storage, storage.clone()
        result = function(*args, **kwargs)
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            self._operations.append((function, inputs, _list_tensors(tree_map(_alias_tensor, result))))
        return result

    def undo_operations(self):
        for storage, saved in self._saved_storages.values():
            storage.copy_(saved)

    @torch.no_grad()
    def replay(self):
        with torch._C._DisableTorchDispatch():
            for function, (args, kwargs), outputs in self._operations:
                for output, values in zip(outputs, _list_tensors(function(*args, **kwargs)), strict=True):
                    output.copy_(values)


def _alias_tensor(value):
    return value.detach() if isinstance(value, torch.Tensor) else value


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def _capture_graph(graph, **options):
    thread_state.graph = graph
    try:
        yield
    finally:
        thread_state.graph = None
        graph.undo_operations()


@contextlib.contextmanager
def record_trace():
    """Yields a `Trace` of this thread's device operations and synchronisations within the context."""
    thread_state.trace = Trace()
    try:
        yield thread_state.trace
    finally:
        thread_state.trace = None


@torch.no_grad()
def _run_backward(outputs, gradients, keep_graph, create_graph, inputs, *_, accumulate_grad, **options):
    """Traverses the autograd graph in Python, because the engine requests streams from the driver."""
    pending, input_gradients = {}, {}

    def send_gradient(node, slot, gradient):
        if node is not None and gradient is not None:
            expected, received = node._input_metadata[slot], pending.setdefault(node, {})
            gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
            received[slot] = received[slot] + gradient if slot in received else gradient

    for output, gradient in zip(outputs, gradients, strict=True):
        send_gradient(*torch.autograd.graph.get_gradient_edge(output)[:2], gradient)
    while pending:
        node = max(pending, key=lambda node: -1 if hasattr(node, "variable") else node._sequence_nr())
        received = pending.pop(node)
        if not hasattr(node, "variable"):
            call = node.apply if isinstance(node, torch.autograd.function.BackwardCFunction) else node
            results = call(*map(received.get, range(len(node._input_metadata))))
            results = results if isinstance(results, tuple) else (results,)
            for edge, gradient in zip(node.next_functions, results, strict=False):
                send_gradient(*edge, gradient)
        elif not accumulate_grad:
            input_gradients[id(node.variable)] = received[0]
        elif node.variable.grad is None:
            node.variable.grad = torch.empty_like(node.variable).copy_(received[0])
        else:
            node.variable.grad += received[0]
    return tuple(input_gradients.get(id(tensor)) for tensor in inputs)


def _compute_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    compute = torch.ops.aten._scaled_dot_product_attention_math
    return compute(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)[0]


def _prepare_thread():
    torch._C._set_only_lift_cpu_tensors(True)
    torch._C._set_multithreading_enabled(False)
    return DeviceMode()


@functools.cache
def install_simulated_cuda():
    """Installs the simulated GPU in this thread and in every thread that starts later."""
    torch._C._ensureCUDADeviceGuardSet()
    start_thread = threading.Thread._bootstrap_inner

    def start_simulating_thread(thread):
        with _prepare_thread():
            start_thread(thread)

    no_op_names = [
        "_lazy_init",
        "init",
        "set_device",
        "set_stream",
        "manual_seed",
        "manual_seed_all",
        "empty_cache",
    ]
    constants = dict.fromkeys(no_op_names) | {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "current_stream": Stream(),
        "get_arch_list": ["sm_90"],
        "get_device_capability": (9, 0),
        "get_rng_state": torch.zeros(1, dtype=torch.uint8),
        "set_rng_state": None,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
    }
    for patcher in (
        patch.multiple(torch.cuda, **{name: lambda *_, v=v, **__: v for name, v in constants.items()}),
        patch.multiple(torch.cuda, Stream=Stream, CUDAGraph=Graph, graph=_capture_graph),
        patch("torch.cuda.is_current_stream_capturing", lambda: thread_state.graph is not None),
        patch("torch.cuda.synchronize", lambda: record_synchronization("synchronize")),
        patch("torch.accelerator.current_accelerator", lambda *_, **__: None),
        patch("torch.Tensor.pin_memory", lambda tensor: tensor),
        patch("torch.nn.functional.scaled_dot_product_attention", _compute_attention),
        patch("torch.autograd._engine_run_backward", _run_backward),
        patch("torch.__future__._swap_module_params_on_conversion", True),
        patch("threading.Thread._bootstrap_inner", start_simulating_thread),
        torch.backends.cudnn.flags(enabled=False),
        _prepare_thread(),
    ):
        _patches.enter_context(patcher)
