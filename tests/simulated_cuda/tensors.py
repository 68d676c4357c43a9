"""CPU tensors that report `cuda:0` as their device, and the dispatcher that runs and records operations."""

import threading
import traceback
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SYNCHRONIZING = {
    aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select, aten.bincount,
    aten._unique2, aten.unique_dim, aten.unique_consecutive, aten._linalg_check_errors, aten._linalg_eigh,
}  # fmt: skip


@dataclass
class Trace:
    synchronizations: list[str] = field(default_factory=list)
    operations: list[str] = field(default_factory=list)
    """Each operation with its tensors' shapes, strides and dtypes, and the values of its host arguments."""


class _ThreadState(threading.local):
    trace = None
    graph = None
    """The graph that is being captured."""


thread_state = _ThreadState()


def record_synchronization(cause):
    if thread_state.graph:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
    if thread_state.trace:
        frames = [f for f in traceback.extract_stack() if "/torch/" not in f.filename]
        caller = [f for f in frames if "/simulated_cuda/" not in f.filename][-1]
        thread_state.trace.synchronizations.append(f"{cause} at {caller.filename}:{caller.lineno}")


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host_values):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            host_values.shape,
            strides=host_values.stride(),
            storage_offset=host_values.storage_offset(),
            dtype=host_values.dtype,
            device="cuda:0",
        )
        self.host_values = host_values
        return self

    def __repr__(self):
        return f"DeviceTensor({self.host_values})"

    def numpy(self, **options):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def tolist(self):
        record_synchronization("tolist")
        return self.host_values.tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


class DeviceMode(TorchDispatchMode):
    """Also intercepts factory operations, which create a device tensor without a device input."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


def _is_on_device(value):
    return isinstance(value, DeviceTensor)


def _dispatch(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    reads_device, requested_device = any(map(_is_on_device, tensors)), kwargs.get("device")
    writes_device = (
        reads_device if requested_device is None else torch.device(requested_device).type == "cuda"
    )
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    if not reads_device and not writes_device:
        return function(*args, **kwargs)

    if function.overloadpacket in (aten._to_copy, aten.copy_):
        _check_copy(function, args, kwargs, writes_device)
    elif reads_device:
        _check_operands(function, args, tensors)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'cuda' device type for generator ({function})")
    if thread_state.trace:
        thread_state.trace.operations.append(f"{function} {tree_map(_describe_argument, (args, kwargs))}")

    host_args, host_kwargs = tree_map(lambda v: v.host_values if _is_on_device(v) else v, (args, kwargs))
    if requested_device is not None:
        host_kwargs["device"] = torch.device("cpu")
    if thread_state.graph:
        result = thread_state.graph.record_operation(function, host_args, host_kwargs)
    else:
        result = function(*host_args, **host_kwargs)
    if function.overloadpacket is aten.copy_:
        return args[0]
    if not writes_device or result is None:
        return result
    result = tree_map(lambda v: DeviceTensor(v) if isinstance(v, torch.Tensor) else v, result)
    if function.is_view or function._schema.is_mutable:
        return return_and_correct_aliasing(function, args, kwargs, result)
    return result


def _check_copy(function, args, kwargs, writes_device):
    source = args[0]
    if function.overloadpacket is aten.copy_:
        source, writes_device = args[1], _is_on_device(args[0])
    is_asynchronous = kwargs.get("non_blocking") or args[2:3] == (True,)
    if _is_on_device(source) != writes_device and source.numel() and not is_asynchronous:
        record_synchronization("copy to the device" if writes_device else "copy to the host")


def _check_operands(function, args, tensors):
    """Raises `RuntimeError` if `tensors` mix devices, and records the synchronisations of `function`.

    CUDA kernels accept a host tensor only as a scalar, or as an index, which synchronises.
    """
    packet = function.overloadpacket
    on_host = [t for t in tensors if not _is_on_device(t) and (t.ndim or packet in (aten.cat, aten.stack))]
    if packet in _INDEXING and _is_on_device(args[0]):
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype == torch.bool or not _is_on_device(index) for index in indices):
            record_synchronization("index")
        on_host = [t for t in on_host if not any(t is index for index in indices)]
    writes_host = function._schema.is_mutable and type(args[0]) is torch.Tensor
    if on_host or writes_host:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({function})"
        )
    if packet in _SYNCHRONIZING:
        record_synchronization(packet.__name__)


def _describe_argument(value):
    if _is_on_device(value):
        return f"{value.dtype}{list(value.shape)}{value.stride()}+{value.storage_offset()}"
    if isinstance(value, torch.Tensor):
        return f"host{value.tolist() if value.numel() < 100 else hash(value.float().numpy().tobytes())}"
    return value
