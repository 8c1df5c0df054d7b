"""`sim`, a kind of torch device whose two members keep real values in host memory.

It refuses to mix devices, runs out of memory, logs what crosses the bus, and reports every access to a `Timeline`.
Importing this registers it for the whole process, which cannot be undone.
"""

import contextlib
import threading
import weakref

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from tests.standins.timeline import Block, Stream, Timeline

aten = torch.ops.aten
COUNT = 2
_ALLOCATE_ONLY = (aten.empty.memory_format, aten.empty_strided.default, aten.new_empty.default)
_TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


class Machine(threading.local):
    """The current device and streams belong to a thread. All else is on the class, and shared."""

    timeline = Timeline()
    capacity = 1 << 30
    transfers = []  # noqa: RUF012
    """Each is ("to device" or "to host", bytes)."""
    pinned = {}  # noqa: RUF012
    """The bytes of each pinned allocation, by address."""
    defaults = ()

    def __init__(self):
        self.index, self.streams = 0, {}

    def device(self, device=None):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return torch.device("sim", self.index if index is None else index)

    def stream(self, device=None):
        index = self.device(device).index
        return self.streams.get(index) or self.defaults[index]

    def allocated(self, device=None):
        blocks = list(self.timeline.blocks.values())
        return sum(each.nbytes for each in blocks if each.owner and each.owner.device == self.device(device))

    @contextlib.contextmanager
    def on(self, device=None, stream=None):
        before = self.index, self.streams
        self.index = self.device(stream.device if stream else device).index
        self.streams = {**self.streams, self.index: stream} if stream else self.streams
        try:
            yield
        finally:
            self.index, self.streams = before


class _Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return COUNT

    def current_device(self):
        return machine.index

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


machine = Machine()
backend_registration._setup_privateuseone_for_python_backend("sim", backend_module=_Backend())
Machine.defaults = tuple(Stream(Machine.timeline, torch.device("sim", index)) for index in range(COUNT))


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        _track(host, device)
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        with torch.inference_mode(host.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=device, **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, *args, **(kwargs or {}))

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        for block in _blocks([self]):
            block.recorded.add(stream)

    def __repr__(self):
        return f"SimTensor({self.host!r}, {self.device})"

    def __reduce_ex__(self, protocol):
        return SimTensor, (self.host, self.device)

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    # With these two, Module.to swaps its parameters for ours.

    def __tensor_flatten__(self):
        return ["host"], self.device

    @staticmethod
    def __tensor_unflatten__(inner, device, size, stride):
        return SimTensor(inner["host"], device)


def _track(host, device):
    storage = host.untyped_storage()
    address, nbytes, blocks = storage.data_ptr(), storage.nbytes(), machine.timeline.blocks
    if nbytes and address not in blocks:
        if machine.allocated(device) + nbytes > machine.capacity:
            raise torch.OutOfMemoryError(f"{device} is out of memory")
        blocks[address] = Block(address, nbytes, machine.stream(device))
        weakref.finalize(storage, machine.timeline.free, address).atexit = False


def _blocks(values):
    addresses = (each.host.untyped_storage().data_ptr() for each in tree_leaves(values) if isinstance(each, SimTensor))
    return [machine.timeline.blocks[address] for address in addresses if address in machine.timeline.blocks]


def _pack(padded, lengths, batch_first):
    """As on a GPU, the lengths must be on the host, and the batch sizes stay there."""
    if isinstance(lengths, SimTensor):
        raise RuntimeError(f"'lengths' argument should be a 1D CPU int64 tensor, but got one on {lengths.device}")
    data, batch_sizes = aten._pack_padded_sequence(padded.host, lengths, batch_first)
    data = SimTensor(data.clone(), padded.device)
    machine.timeline.operation(machine.stream(padded.device), _blocks(padded), _blocks(data))
    return data, batch_sizes


def _dispatch(op, *args, **kwargs):
    if op is aten._pack_padded_sequence.default:
        return _pack(*args)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    devices = [each.device for each in tensors if isinstance(each, SimTensor)]
    is_copy = op in (aten.copy_.default, aten._to_copy.default)
    from_host = any(each.ndim and not isinstance(each, SimTensor) for each in tensors) and op not in _TAKE_HOST_INDICES
    if not is_copy and (len(set(devices)) > 1 or from_host):
        raise RuntimeError(f"Expected all tensors to be on the same device ({op})")
    target = torch.device(kwargs.get("device") or (args[0].device if is_copy else devices[0]))
    target = machine.device(target) if target.type == "sim" else target

    host_args, host_kwargs = tree_map(lambda each: each.host if isinstance(each, SimTensor) else each, (args, kwargs))
    if kwargs.get("device") is not None:
        host_kwargs.update(device=torch.device("cpu"), pin_memory=False)
    result = op(*host_args, **host_kwargs)
    if op is aten.copy_.default:
        result = args[0]
    elif target.type == "sim":
        result = tree_map(lambda each: SimTensor(each, target) if isinstance(each, torch.Tensor) else each, result)
        result = return_and_correct_aliasing(op, args, kwargs, result) if tensors else result

    if not (op.is_view or op in _ALLOCATE_ONLY):
        stream = machine.stream(devices[0] if devices and target.type != "sim" else target)
        machine.timeline.operation(stream, _blocks(tensors), _blocks(result))
        if is_copy:
            non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
            _crossing(args[1] if op is aten.copy_.default else args[0], result, stream, non_blocking)
        elif op in (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default):
            machine.transfers.append(("to host", 8))
            stream.synchronize()
    return result


def _crossing(source, result, stream, non_blocking):
    if isinstance(source, SimTensor) == isinstance(result, SimTensor):
        return
    machine.transfers.append(("to host" if isinstance(source, SimTensor) else "to device", source.nbytes))
    if non_blocking and not isinstance(source, SimTensor) and _is_pinned(source):
        machine.timeline.copying_from(source, stream)
    else:
        stream.synchronize()


def _is_pinned(tensor, device=None):
    return not isinstance(tensor, SimTensor) and (
        not tensor.numel() or tensor.untyped_storage().data_ptr() in machine.pinned
    )


def _as_pinned(tensor):
    storage = tensor.untyped_storage()
    if storage.nbytes():
        machine.pinned[storage.data_ptr()] = storage.nbytes()
        weakref.finalize(storage, machine.pinned.pop, storage.data_ptr()).atexit = False
    return tensor


def _empty(*size, pin_memory=False, real=torch.empty, **options):
    return _as_pinned(real(*size, **options)) if pin_memory else real(*size, **options)


torch.empty = _empty
torch.Tensor.is_pinned = _is_pinned
torch.Tensor.pin_memory = lambda tensor, device=None: tensor if _is_pinned(tensor) else _as_pinned(tensor.clone())

# These have no SimTensor among their arguments to dispatch on.
_library = torch.library.Library("aten", "IMPL")
for _op in (*_ALLOCATE_ONLY[:2], aten.arange.default, aten.arange.start, aten.arange.start_step):
    _library.impl(_op, lambda *args, _op=_op, **kwargs: _dispatch(_op, *args, **kwargs), "PrivateUse1")
_library.impl(
    "_copy_from", lambda source, to, non_blocking=False: _dispatch(aten.copy_.default, to, source), "PrivateUse1"
)


def _autocast_linear(*tensors):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return aten.linear(*(each if each is None else each.to(dtype) for each in tensors))


# Autocast narrows linear layers, and leaves all else alone.
_library.impl("linear", _autocast_linear, "AutocastPrivateUse1")
_fallbacks = torch.library.Library("_", "IMPL")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
