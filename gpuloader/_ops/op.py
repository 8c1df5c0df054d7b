"""`Op`, the base of the built-in transforms, and running several of them on one batch."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import PLAIN, Layout
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._gather.buffers import Recycler
from gpuloader._gather.windows import ColumnWindows
from gpuloader._ingest.chunk import label_in
from gpuloader._kernels.stages import Queue
from gpuloader._ops import waves
from gpuloader._ops.contents import Contents
from gpuloader._ops.context import Context, Made, Steps, next_draws, running
from gpuloader._ops.putting import check_new_lengths, put
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._ops.taking import layout_in, take


class Op:
    """A built-in transform. A subclass says which field it takes, and turns that one `Seq` into another.

    Everything else is done here, alike in a loader and outside one: finding the field's real steps, moving aligned
    fields with it, and making its lengths, mask and so on again.
    """

    _field: str | int
    _axis: int | None = None
    """One sample's time axis, if the user gave it."""
    _out: str | None = None
    """The name of its result, if that is a new field."""
    _stored_as: Field | None = None
    """How a dataset would store that field and give the same batches."""
    _is_random: ClassVar[bool] = False
    _takes_waveforms: ClassVar[bool] = False
    """If so, it gets one channel with the lengths on the host, perhaps still in its column."""
    _changes_lengths: ClassVar[bool] = False

    def __call__(self, batch: Any) -> Any:
        return run([self], batch, running.get(), is_untouched=False)

    def __getstate__(self) -> dict[str, Any]:
        """What it has cached is made again."""
        cached = functools.cached_property
        return {
            key: value for key, value in vars(self).items() if not isinstance(getattr(type(self), key, None), cached)
        }

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        """Refuse a field that it cannot take, and describe the result.

        A loader asks when it is built, about its whole dataset. It is asked again about each batch.
        """
        return spec

    def _apply(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        """The result. `draws` is None unless the op is random. Kernels' work may be left in the `queue`."""
        raise NotImplementedError

    @functools.cached_property
    def _recycler(self) -> Recycler:
        return Recycler(torch.float32)

    def _empty(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """A float32 tensor for a result."""
        if device == _runtime.CPU:
            return self._recycler.empty(*shape)
        return torch.empty(shape, dtype=torch.float32, device=device)


def is_op(step: Any) -> bool:
    """A subclass with a `__call__` of its own is the user's transform."""
    return type(step).__call__ is Op.__call__


def run(ops: Sequence[Op], batch: Any, context: Context | None, *, is_untouched: bool) -> Any:
    """The batch after the ops. If it `is_untouched`, it comes from a gather, and no code of the user's has seen it."""
    op = ops[0]
    try:
        progress = _Run(batch, context, is_untouched)
        for op in ops:
            progress.apply(op)
        return progress.finish()
    except DataError as error:
        raise blamed(op, error) from None


def blamed(op: Op, error: DataError) -> DataError:
    return type(error)(f"{type(op).__name__}: {error}")


def followers_of(contents: Contents, name: str, layout: Layout) -> list[str]:
    """The waveforms that must change their lengths with this one. Any other aligned field is refused."""
    check_new_lengths(contents, name, layout)
    aligned = contents.aligned(name)
    for other, each in contents.layouts.items():
        if each.kind == "array" and each.leader in layout.twins and each.leader != layout.leader:
            raise DataError(
                f"it would put {name!r} out of step with {other!r}, which is as long in every sample. If that is a "
                f"waveform which is to follow, pass fields={{{each.leader!r}: Field(aligned_with={layout.leader!r})}} "
                "to the dataset. If it is independent, give it aligned_with=False."
            )
    for other, each in aligned.items():
        is_waveform = each.kind != "array" or (each.pad_value is not None and math.prod(each.step_shape or ()) == 1)
        if not is_waveform or each.rate != 1 or layout.rate != 1 or contents.copies(name):
            raise DataError(
                f"it would put {name!r} out of step with {other!r}, which is aligned with it. "
                "Leave that out of the outputs, and compute it afterwards, as LogMel does."
            )
    return [other for other, each in aligned.items() if each.kind == "array"]


def refuse_to_replace(name: str, aligned: Sequence[str]) -> None:
    raise DataError(
        f"its result takes the place of {name!r}, but has other lengths or padding, and so would be out of step with "
        f"{aligned[0]!r}, which is aligned with that. Give the result another name with out=."
    )


def in_the_way(contents: Contents, name: str, source: str) -> list[str]:
    """What is aligned with the field that an op's result replaces, besides the field that the result is made of."""
    check_new_lengths(contents, name, contents.layouts.get(name, PLAIN))
    field = contents.layouts.get(source, PLAIN).field
    return [other for other, each in contents.aligned(name).items() if each.field != field]


class _Run:
    """Ops that follow each other share a batch's sequences, and so can work in place and have their kernels fused."""

    def __init__(self, batch: Any, context: Context | None, is_untouched: bool) -> None:
        self._contents = Contents(batch, {} if context is None else context.layouts)
        self._context, self._is_untouched = context, is_untouched
        self._seqs: dict[str, Seq] = {}
        self._made: dict[str, Field | None] = {}
        self._readers: dict[str, Op] = {}
        if is_untouched and context is not None and (info := context.info) is not None:
            self._queue, info.pending = Queue(info.pending), None
        else:
            self._queue = Queue()

    def apply(self, op: Op) -> None:
        contents = self._contents
        name = contents.name_of(op._field)
        seq = self._take(name, op)
        longest = int(seq.host_lengths.max(initial=0)) if op._takes_waveforms else 0
        op._plan(SeqSpec(name, seq.layout, seq.sample_rate, longest, functools.partial(self._longest_sample, seq)))
        followers = followers_of(contents, name, seq.layout) if op._changes_lengths else []
        draws = next_draws(self._context) if op._is_random else None
        for other in followers:
            self._resize(other, op._apply(self._take(other, op), draws, self._queue), [])
        result = op._apply(seq, draws, self._queue)
        if op._out is not None:
            self._add(op._out, result, name, op)
        elif op._changes_lengths:
            fields = {contents.layouts[other].field for other in followers}
            orphans = [(key, each.kind) for key, each in contents.aligned(name).items() if each.field not in fields]
            self._resize(name, result, orphans)
        else:
            self._seqs[name] = result
            contents.set(name, result.values)

    def finish(self) -> Any:
        contents, context = self._contents, self._context
        for name, seq in self._seqs.items():
            if isinstance(seq.values, ColumnWindows):
                self._seqs[name] = waves.written(seq, self._queue, self._readers[name]._empty)
                contents.set(name, self._seqs[name].values)
        self._queue.flush()
        if context is not None:
            context.layouts = context.layouts | contents.new_layouts if contents.new_layouts else context.layouts
            for name, seq in self._seqs.items():
                assert isinstance(seq.values, torch.Tensor)
                tensor = weakref.ref(seq.values)
                context.results.append((tensor, Steps(seq.lengths, seq.starts, seq.sample_rate)))
                if name in self._made:
                    context.made.append(Made(name, tensor, seq.values.shape, seq.host_lengths, self._made[name]))
        return contents.batch()

    def _take(self, name: str, op: Op) -> Seq:
        contents, context = self._contents, self._context
        seq, layout = self._seqs.get(name), contents.layouts.get(name, PLAIN)
        is_as_gathered = self._is_untouched and context is not None and seq is None
        # The layout of floats that the user's code has not had is right, and needs no second look.
        if not (self._is_untouched and layout.pad_value and op._axis is None) or op._takes_waveforms:
            own, layout = layout, layout_in(contents, name, op._axis, is_waveform=op._takes_waveforms)
            is_as_gathered = is_as_gathered and own.time_axis == layout.time_axis
        if is_as_gathered and context is not None and (steps := context.gathered(layout)) is not None:
            seq = Seq(contents.values[name], steps.lengths, layout, steps.sample_rate, steps.starts, True)
        elif seq is None or seq.layout.time_axis != layout.time_axis:
            self._queue.flush()
            seq = take(contents, name, layout, context)
        is_fixed = op._is_random or op._takes_waveforms or isinstance(seq.lengths, np.ndarray) or seq.lengths.is_cpu
        if (
            is_fixed
            and _runtime.is_cuda(seq.values.device)
            and not torch.compiler.is_compiling()
            and _runtime.is_capturing()
        ):
            raise RuntimeError(
                f"a transform of field {name!r} ran while a CUDA graph was being captured, so every replay would "
                "use this batch's lengths and masks. Run it before the capture, as the loader's transform."
            )
        if op._takes_waveforms and not isinstance(seq.lengths, np.ndarray):
            seq = seq.on_host(name)
        elif isinstance(seq.values, ColumnWindows) and not op._takes_waveforms:
            seq = waves.written(seq, self._queue, op._empty)
        self._seqs[name] = seq
        self._readers.setdefault(name, op)
        return seq

    def _resize(self, name: str, result: Seq, orphans: list[tuple[str, str]]) -> None:
        """`orphans` describe fields that were in step with this one, but are not in the batch."""
        layout = result.layout
        if layout.rate != 1:  # Nothing of its leader is in the batch.
            result = result._replace(layout=layout._replace(leader=layout.field, rate=1))
        self._seqs[name] = result
        self._made.setdefault(name, None)
        put(self._contents, name, result, self._contents.descriptions(name) + orphans)

    def _add(self, name: str, result: Seq, source: str, op: Op) -> None:
        """A new field, with its lengths. One of that name gives way, and what described it describes the new one."""
        contents, field = self._contents, f"{name} from {source}"
        layout = result.layout._replace(field=field, leader=field, name=name)
        descriptions = contents.descriptions(name)
        if name in contents.layouts and contents.aligned(name):
            aligned, old = in_the_way(contents, name, source), contents.layouts[name]
            if self._is_in_step(name, result):
                layout = layout._replace(field=old.field, leader=old.leader, rate=old.rate)
            elif aligned:
                refuse_to_replace(name, aligned)
        elif name in contents.values:
            check_new_lengths(contents, name, contents.layouts.get(name, PLAIN))
        if (f"{name}_lengths", "lengths") not in descriptions:
            descriptions.append((f"{name}_lengths", "lengths"))
        self._seqs[name] = result = result._replace(layout=layout)
        self._made[name] = op._stored_as
        put(contents, name, result, descriptions)
        if self._context is not None and (lengths := contents.values[f"{name}_lengths"]).is_cpu:
            self._context.held[id(lengths)] = lengths

    def _is_in_step(self, name: str, result: Seq) -> bool:
        """Whether a result has just the real steps of the field that it replaces."""
        old, context = self._seqs.get(name), self._context
        layout = self._contents.layouts[name]
        if old is None and context is not None and self._is_untouched and (steps := context.gathered(layout)):
            old = Seq(self._contents.values[name], steps.lengths, layout)
        elif old is None:
            self._queue.flush()
            old = take(self._contents, name, layout, context)
        is_padded_alike = layout.batch_axis is None or (old.width == result.width and not layout.left)
        return is_padded_alike and old.lengths.tolist() == result.lengths.tolist()

    def _longest_sample(self, seq: Seq) -> str:
        """By its index in the dataset if the rows are still the gather's, and by any file or name in the batch."""
        row, count = int(seq.host_lengths.argmax()), len(seq.lengths)
        index = self._context.index_of(row) if self._context and self._is_untouched else None
        lists = {
            name: each for name, each in self._contents.values.items() if isinstance(each, list) and len(each) == count
        }
        label = label_in({name: each[row] for name, each in lists.items()})
        return (f"row {row} of the batch" if index is None else f"sample {index}") + (
            "" if label is None else f" ({label})"
        )
