"""Running the ops that follow each other on one batch."""

import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import PLAIN
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._gather.windows import ColumnWindows
from gpuloader._ingest.table import label_in
from gpuloader._kernels.stages import Queue
from gpuloader._ops import waves
from gpuloader._ops.alignment import check_new_lengths, followers_of, in_the_way, refuse_to_replace, refuse_twins
from gpuloader._ops.contents import Contents
from gpuloader._ops.context import Context, Made, Steps, next_draws
from gpuloader._ops.putting import put
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._ops.taking import geometry_in, take

if TYPE_CHECKING:
    from gpuloader._ops.op import Op


def run(ops: Sequence["Op"], batch: Any, context: Context | None, *, is_untouched: bool) -> Any:
    """The batch after the ops. If it `is_untouched`, it comes from a gather, and no code of the user's has seen it."""
    op = ops[0]
    try:
        progress = _Run(batch, context, is_untouched)
        for op in ops:
            progress.apply(op)
        return progress.finish()
    except DataError as error:
        raise blamed(op, error) from None


def blamed(op: "Op", error: DataError) -> DataError:
    return type(error)(f"{type(op).__name__}: {error}")


class _Run:
    """Ops that follow each other share a batch's sequences, and so can work in place and have their kernels fused."""

    def __init__(self, batch: Any, context: Context | None, is_untouched: bool) -> None:
        self._contents = Contents(batch, {} if context is None else context.geometries)
        self._context, self._is_untouched = context, is_untouched
        self._seqs: dict[str, Seq] = {}
        self._made: dict[str, Field | None] = {}
        self._readers: dict[str, Op] = {}
        if is_untouched and context is not None and (info := context.info) is not None:
            self._queue, info.pending = Queue(info.pending), None
        else:
            self._queue = Queue()

    def apply(self, op: "Op") -> None:
        contents = self._contents
        name = contents.name_of(op._field)
        seq = self._take(name, op)
        longest = int(seq.host_lengths.max(initial=0)) if op._takes_waveforms else 0
        op._plan(SeqSpec(name, seq.geometry, seq.sample_rate, longest, functools.partial(self._longest_sample, seq)))
        followers = followers_of(contents, name, seq.geometry) if op._changes_lengths else []
        if op._changes_lengths and self._context is not None:
            refuse_twins(contents, name, seq.geometry, self._context.as_long_as(seq.geometry))
        draws = next_draws(self._context) if op._is_random else None
        for other in followers:
            self._resize(other, op._apply(self._take(other, op), draws, self._queue), [])
        result = op._apply(seq, draws, self._queue)
        if op._out is not None:
            self._add(op._out, result, name, op)
        elif op._changes_lengths:
            fields = {contents.geometries[other].field for other in followers}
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
            context.geometries = (
                context.geometries | contents.new_geometries if contents.new_geometries else context.geometries
            )
            for name, seq in self._seqs.items():
                assert isinstance(seq.values, torch.Tensor)
                tensor = weakref.ref(seq.values)
                context.results.append((tensor, Steps(seq.lengths, seq.starts, seq.sample_rate)))
                if name in self._made:
                    context.made.append(Made(name, tensor, seq.values.shape, seq.host_lengths, self._made[name]))
        return contents.batch()

    def _take(self, name: str, op: "Op") -> Seq:
        contents, context = self._contents, self._context
        seq, geometry = self._seqs.get(name), contents.geometries.get(name, PLAIN)
        is_as_gathered = self._is_untouched and context is not None and seq is None
        # The geometry of floats that the user's code has not had is right, and needs no second look.
        if not (self._is_untouched and geometry.pad_value and op._axis is None) or op._takes_waveforms:
            own, geometry = geometry, geometry_in(contents, name, op._axis, is_waveform=op._takes_waveforms)
            is_as_gathered = is_as_gathered and own.time_axis == geometry.time_axis
        if is_as_gathered and context is not None and (steps := context.gathered(geometry)) is not None:
            seq = Seq(contents.values[name], steps.lengths, geometry, steps.sample_rate, steps.starts, True)
        elif seq is None or seq.geometry.time_axis != geometry.time_axis:
            self._queue.flush()
            seq = take(contents, name, geometry, context)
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
        geometry = result.geometry
        if geometry.rate != 1:  # Nothing of its leader is in the batch.
            result = result._replace(geometry=geometry._replace(leader=geometry.field, rate=1))
        self._seqs[name] = result
        self._made.setdefault(name, None)
        put(self._contents, name, result, self._contents.descriptions(name) + orphans)

    def _add(self, name: str, result: Seq, source: str, op: "Op") -> None:
        """A new field, with its lengths. One of that name gives way, and what described it describes the new one."""
        contents, field = self._contents, f"{name} from {source}"
        geometry = result.geometry._replace(field=field, leader=field, name=name)
        descriptions = contents.descriptions(name)
        if name in contents.geometries and contents.aligned(name):
            aligned, old = in_the_way(contents, name, source), contents.geometries[name]
            if self._is_in_step(name, result):
                geometry = geometry._replace(field=old.field, leader=old.leader, rate=old.rate)
            elif aligned:
                refuse_to_replace(name, aligned)
        elif name in contents.values:
            check_new_lengths(contents, name, contents.geometries.get(name, PLAIN))
        if (f"{name}_lengths", "lengths") not in descriptions:
            descriptions.append((f"{name}_lengths", "lengths"))
        self._seqs[name] = result = result._replace(geometry=geometry)
        self._made[name] = op._stored_as
        put(contents, name, result, descriptions)
        if self._context is not None and (lengths := contents.values[f"{name}_lengths"]).is_cpu:
            self._context.held[id(lengths)] = lengths

    def _is_in_step(self, name: str, result: Seq) -> bool:
        """Whether a result has just the real steps of the field that it replaces."""
        old, context = self._seqs.get(name), self._context
        geometry = self._contents.geometries[name]
        if old is None and context is not None and self._is_untouched and (steps := context.gathered(geometry)):
            old = Seq(self._contents.values[name], steps.lengths, geometry)
        elif old is None:
            self._queue.flush()
            old = take(self._contents, name, geometry, context)
        is_padded_alike = geometry.batch_axis is None or (old.width == result.width and not geometry.left)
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
