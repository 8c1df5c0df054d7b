"""torch's compute kernels, which the mock cannot run.

Each first runs for real with its launches dropped, which keeps its checks, allocations and waits. Then it runs on the
CPU, over the same memory.
"""

import contextlib
import functools
import os
import re
import threading
import warnings

import torch

from mockcuda import graphs, library

# These launch no kernel of their own, and are left wholly to torch.
_REAL = re.compile(
    r"empty.*|resize_|set_|as_strided|view.*|unfold|_reshape_alias|is_set_to|record_stream|_local_scalar_dense"
    r"|is_pinned|_pin_memory|_efficientzerotensor|_fused_sdp_choice|_use_cudnn.*"
)
# These call cuBLAS or the like, or read back what a kernel wrote, and so are not rehearsed.
_UNREHEARSED = re.compile(r".*(foreach|mm|mv|dot|conv|linalg|fft|ctc_loss|embedding.*backward|index_put|multinomial).*")
_thread = threading.local()


def adapt(_):
    global _overrides  # They last as long as this object does.
    wanted = os.environ["MOCKCUDA_TORCH"]
    if torch.__version__.partition("+")[0] != wanted or not torch.version.cuda:
        raise RuntimeError(
            f"the mock was asked for the CUDA build of torch {wanted}, but {torch.__file__} is {torch.__version__}. "
            "Set MOCKCUDA_TORCH before scripts/mock-cuda, and use the `python` that it puts on the PATH."
        )
    torch.backends.cudnn.enabled = False
    torch.distributed.init_process_group = functools.partial(_over_gloo, torch.distributed.init_process_group)
    if os.environ.get("MOCKCUDA_IDLE", "0") != "0":
        return
    graphs.adapt()
    _overrides = torch.library.Library("aten", "IMPL")
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That kernels are being overridden.
        for name in ["aten::copy_", *names]:
            space, base, overload = re.split(r"::|\.", name + ".")[:3]
            if space == "aten" and not _REAL.fullmatch(base):
                op = getattr(getattr(torch.ops.aten, base), overload or "default")
                kernel = functools.partial(_fallback, op, torch.library.get_kernel(op, "CUDA").call_boxed)
                _overrides.impl(op, kernel, "CUDA", with_keyset=True)
        _overrides.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")


def _over_gloo(init_process_group, backend=None, *args, device_id=None, **kwargs):
    """NCCL cannot run here, and gloo takes CUDA tensors too."""
    return init_process_group("gloo", *args, **kwargs)


def _gru_cell(from_input, from_hidden, hidden, input_bias=0, hidden_bias=0):
    """A GRU's step on CUDA, which has no twin on the CPU."""
    r, z, n = (from_input + input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = (from_hidden + hidden_bias).chunk(3, 1)
    return torch.lerp((n + (r + hidden_r).sigmoid() * hidden_n).tanh(), hidden, (z + hidden_z).sigmoid()), hidden


def _fallback(op, real, keys, *args, **kwargs):
    boxed, capturing = _boxed(op, args), graphs.is_capturing()
    is_transfer = op is torch.ops.aten.copy_.default and not capturing and _is_transfer(*boxed)
    if is_transfer or getattr(_thread, "rehearsing", False):
        return real(keys, *boxed, **kwargs)
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    leaves, tree = torch.utils._pytree.tree_flatten((args if takes_numbers else boxed, kwargs))
    places = (each.device if isinstance(each, torch.Tensor) else each for each in leaves)
    device = next(each for each in places if isinstance(each, torch.device) and each.type == "cuda")
    stream, rehearsed = torch.cuda.current_stream(device), None
    if _reads_back(op, leaves, kwargs):
        stream.synchronize()
    elif not _UNREHEARSED.fullmatch(op.__name__):
        with _rehearsal():
            rehearsed = real(keys, *boxed, **kwargs)
    if not capturing:
        graphs.finish(stream)

    # A captured kernel changes nothing until it is replayed, so it runs on copies, for the shapes of its results.
    aliases = [_on_cpu(each) for each in leaves]
    operands = [each.clone() if capturing and isinstance(each, torch.Tensor) else each for each in aliases]
    given = {id(operand): each for operand, each in zip(operands, leaves, strict=True)}
    with _random_state(op, leaves, device):
        result = _call(op, tree, operands)
    values = _as_list(result)
    outs = _as_list(rehearsed) if rehearsed is not None else [None] * len(values)
    outs = [_output(value, given.get(id(value), out), device) for value, out in zip(values, outs, strict=True)]
    targets = [_on_cpu(out) for out in outs]
    if capturing:
        graphs.note(lambda: _write(targets, _as_list(_call(op, tree, aliases))))
    else:
        _write(targets, values)
    return type(result)(outs) if isinstance(result, tuple | list) else outs[0]


def _call(op, tree, operands):
    args, kwargs = tree.unflatten(operands)
    return op(*args, **kwargs)


def _as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def _output(value, out, device):
    """The tensor on the device that is to hold `value`."""
    if not isinstance(value, torch.Tensor):
        return value
    if out is None:
        return torch.empty_like(value, device=device)
    return out if out.shape == value.shape else out.resize_(value.shape)


def _write(targets, values):
    for target, value in zip(targets, values, strict=True):
        if isinstance(value, torch.Tensor) and target.data_ptr() != value.data_ptr():
            target.copy_(value)


def _boxed(op, args):
    """A number that torch wrapped in a tensor reaches Python bare, and must be wrapped again."""

    def box(value, formal):
        if not (isinstance(value, int | float | complex) and isinstance(formal.type, torch.TensorType)):
            return value
        other = [each for each in args if isinstance(each, torch.Tensor)][-1]
        return torch.tensor(value, dtype=torch.result_type(other, value), device="cpu")

    return list(map(box, args, op._schema.arguments))


def _is_transfer(to, source, non_blocking=False):
    """Whether `copy_` is a memcpy. Between devices, it casts and packs by further calls, which come back here."""
    alike = len({(each.dtype, each.shape, each.is_conj(), each.is_neg()) for each in (to, source)}) == 1
    return to.device != source.device or (alike and to.is_contiguous() and source.is_contiguous())


def _reads_back(op, leaves, kwargs):
    """Whether the real kernel would wait for a value from the device, which a rehearsal cannot give it."""
    if op.__name__.startswith("index."):
        return any(getattr(each, "dtype", None) in (torch.bool, torch.uint8) for each in leaves[1:])
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return not tags.isdisjoint(op.tags) and kwargs.get("output_size") is None


def _on_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    alias.set_(memory, value.storage_offset(), value.shape, value.stride())
    alias = alias.conj() if value.is_conj() else alias
    return alias._neg_view() if value.is_neg() else alias


@contextlib.contextmanager
def _rehearsal():
    _thread.rehearsing = True
    library.mock_rehearse(1)
    try:
        yield
    finally:
        _thread.rehearsing = False
        library.mock_rehearse(0)


@contextlib.contextmanager
def _random_state(op, leaves, device):
    """Random numbers follow the device's generator, and leave the CPU's as it was."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with torch.random.fork_rng([], enabled=is_random):
        if is_random:
            own = (each for each in leaves if isinstance(each, torch.Generator))
            generator = next(own, torch.cuda.default_generators[torch.cuda._get_device_index(device, True)])
            torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
        yield
