"""Running consecutive ops on one batch."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import PLAIN, Geometry
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._ingest.table import label_in
from gpuloader._kernels.stages import Queue
from gpuloader._ops import waves
from gpuloader._ops.alignment import Timelines, check_new_lengths, followers_of, refuse_twins
from gpuloader._ops.contents import Contents
from gpuloader._ops.context import Context, Made, Steps, next_draws
from gpuloader._ops.putting import put
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._ops.taking import geometry_in, take

if TYPE_CHECKING:
    from gpuloader._ops.op import BatchOp, Op


def run(ops: Sequence["Op"], batch: Any, context: Context | None, *, is_untouched: bool) -> Any:
    """Return the batch after the ops. `is_untouched` says that a gather made it, and the user's code has not had it."""
    op = ops[0]
    try:
        progress = Run(Contents(batch, {} if context is None else context.geometries), context, is_untouched)
        for op in ops:
            progress.apply(op, next_draws(context) if op._is_random else None)
        return progress.finish(ops[0])
    except DataError as error:
        raise blamed(op, error) from None


def blamed(op: "Op", error: DataError) -> DataError:
    """Return the error with the op's name before its message."""
    return type(error)(f"{type(op).__name__}: {error}")


def planned(op: "Op", spec: SeqSpec) -> SeqSpec:
    """Return an op's plan for a field, or refuse a result that would outgrow its fixed padded length."""
    result = op._plan(spec)
    if op._changes_lengths and (pad_to := result.geometry.pad_to) is not None and result.longest > pad_to:
        raise DataError(
            f"{result.longest_sample()} has {result.longest} steps in field {spec.name!r}, which exceeds "
            f"pad_to={pad_to}. Raise pad_to to {result.longest}."
        )
    return result


class Run:
    """A batch on its way through consecutive ops, which pass their `Seq`s on, and so can work in place and fuse."""

    def __init__(self, contents: Contents, context: Context | None, is_untouched: bool) -> None:
        self._contents, self._context, self._is_untouched = contents, context, is_untouched
        self._seqs: dict[str, Seq] = {}
        self._made: dict[str, Field | None] = {}
        self._timelines = Timelines()
        if is_untouched and context is not None and (info := context.info) is not None:
            self._queue, info.pending = Queue(info.pending), None
        else:
            self._queue = Queue()

    def apply(self, op: "Op", draws: Any) -> None:
        """Take the op's field from the batch, with any field that must follow it, and put the results back."""
        if op._makes_batch:
            return self._replace_batch(cast("BatchOp", op))
        contents = self._contents
        name = contents.name_of(op.field)
        seq = self._take(name, op)
        if op._out is not None:
            self._add(op._out, self._result(op, name, seq, draws), name, op._mask)
            self._made[op._out] = op._stored_as
        elif op._changes_lengths:
            self._resize(op, name, seq, draws)
        else:
            self._seqs[name] = result = self._result(op, name, seq, draws)
            contents.set(name, result.values)

    def finish(self, first: "Op") -> Any:
        """Run the queued kernels, note the results for later transforms, and return the new batch."""
        contents, context = self._contents, self._context
        for name, seq in self._seqs.items():
            self._seqs[name] = seq = waves.written(seq, self._queue, first._empty)
            contents.set(name, seq.values)
        self._queue.flush()
        if context is not None:
            if contents.new_geometries:
                context.geometries = context.geometries | contents.new_geometries
            for name, seq in self._seqs.items():
                tensor = weakref.ref(seq.tensor)
                context.results.append((tensor, Steps(seq.lengths, seq.starts, seq.sample_rate)))
                if name in self._made:
                    context.made.append(Made(name, tensor, seq.tensor.shape, seq.host_lengths, self._made[name]))
        return contents.batch()

    def _take(self, name: str, op: "Op") -> Seq:
        contents, is_waveform = self._contents, op._takes_waveforms
        geometry = contents.geometries.get(name, PLAIN)
        # The geometry of floats that the user's code has not had is right, and needs no second look.
        is_known = self._is_untouched and geometry.time_axis is not None and op.axis is None and not is_waveform
        if not (is_known and contents.values[name].dtype.is_floating_point):
            geometry = geometry_in(contents, name, op.axis, is_waveform=is_waveform, any_dtype=op._only_moves_steps)
        seq = self._seqs.get(name)
        if seq is None or seq.geometry.time_axis != geometry.time_axis:
            self._seqs[name] = seq = self._read(name, geometry)
        return seq

    def _resize(self, op: "Op", name: str, seq: Seq, draws: Any) -> None:
        """Run an op that changes lengths on a field and on its followers, and make their descriptions again."""
        contents = self._contents
        followers = followers_of(contents, name, seq.geometry, any_field=op._only_moves_steps)
        if self._context is not None:
            refuse_twins(contents, name, seq.geometry, self._context.as_long_as(seq.geometry))
        if op._as_window is not None:
            self._timelines.crop(name, seq.geometry.leader or name, op._as_window.place)
        fields = {contents.geometries[other].field for other in followers}
        # These describe aligned fields that are not in the batch themselves.
        orphans = [(key, each.kind) for key, each in contents.aligned(name).items() if each.field not in fields]
        result = self._result(op, name, seq, draws)
        if (geometry := result.geometry).rate != 1:  # Nothing of its leader is in the batch.
            result = result._replace(geometry=geometry._replace(leader=geometry.field, rate=1))
        leader, results = self._seqs[name], {name: result}
        for other in followers:  # All are taken before any is put back, since they may have their lengths in common.
            results[other] = self._result(op, other, self._take(other, op)._replace(leader=leader), draws)
        for other, each in results.items():
            self._made.setdefault(other, None)
            self._put(other, each._replace(leader=None), contents.descriptions(other) + orphans * (other == name))

    def _add(self, name: str, result: Seq, source: str, mask: str | None) -> None:
        """Add a field, its lengths and any `mask`. What described a field that it replaces describes the new one."""
        contents, field = self._contents, f"{name} from {source}"
        geometry = result.geometry._replace(field=field, leader=field, name=name)
        if name in contents.values:
            check_new_lengths(contents, name, contents.geometries.get(name, PLAIN))
        if name in contents.geometries and (aligned := contents.aligned(name)):
            old, made_from = contents.geometries[name], contents.geometries.get(source, PLAIN).field
            if _are_in_step(self._seqs.get(name) or self._read(name, old), result):
                geometry = geometry._replace(field=old.field, leader=old.leader, rate=old.rate)
            elif others := [other for other, each in aligned.items() if each.field != made_from]:
                raise DataError(
                    f"its result takes the place of {name!r}, but has other lengths or padding, and so would be out "
                    f"of step with {others[0]!r}, which is aligned with that. Give the result another name with out=."
                )
        self._timelines.join(geometry, contents.geometries.get(source, PLAIN).leader or source)
        descriptions = contents.descriptions(name)
        if mask in contents.values and (mask, "mask") not in descriptions:
            raise DataError(f"the batch already has {mask!r}, which is no mask of {name!r}. Give mask= another name.")
        added = [(f"{name}_lengths", "lengths"), *([] if mask is None else [(mask, "mask")])]
        self._put(name, result._replace(geometry=geometry), list(dict.fromkeys(descriptions + added)))
        if self._context is not None and getattr(lengths := contents.values[f"{name}_lengths"], "is_cpu", False):
            self._context.held[id(lengths)] = lengths

    # ---- The steps that touch data, which planning.py replaces ----

    def _read(self, name: str, geometry: Geometry) -> Seq:
        """Return a field as the batch holds it. Until the user's code has had the batch, the gather's lengths serve."""
        contents, context = self._contents, self._context
        is_as_gathered = self._is_untouched and name not in self._seqs
        is_as_gathered = is_as_gathered and contents.geometries.get(name, PLAIN).time_axis == geometry.time_axis
        if is_as_gathered and context is not None and (steps := context.gathered(geometry)) is not None:
            return Seq(contents.values[name], steps.lengths, geometry, steps.sample_rate, steps.starts, True)
        self._queue.flush()
        return take(contents, name, geometry, context)

    def _result(self, op: "Op", name: str, seq: Seq, draws: Any) -> Seq:
        uses_the_host = op._is_random or not op._takes_any_layout or getattr(seq.lengths, "is_cpu", True)
        is_eager_on_gpu = _runtime.is_cuda(seq.values.device) and not torch.compiler.is_compiling()
        if uses_the_host and is_eager_on_gpu and _runtime.is_capturing():
            raise RuntimeError(
                f"a transform of field {name!r} ran while a CUDA graph was being captured, so every replay would "
                "use this batch's lengths and masks. Run it before the capture, as the loader's transform."
            )
        if not (op._takes_any_layout or isinstance(seq.lengths, np.ndarray)):
            self._seqs[name] = seq = seq.on_host(name)
        if not op._takes_waveforms:
            seq = waves.written(seq, self._queue, op._empty)
        longest = 0 if op._takes_any_layout else int(seq.host_lengths.max(initial=0))
        planned(op, SeqSpec(name, seq.geometry, seq.sample_rate, longest, lambda: self._longest_sample(seq)))
        return op._run(seq, draws, self._queue)

    def _replace_batch(self, op: "BatchOp") -> None:
        self.finish(op)
        seqs = op._inputs(self._contents, lambda name, geometry: self._read(name, geometry).on_host(name))
        batch = op._batch(seqs, None if self._context is None else self._context.request.shaping.rows)
        self._contents, self._seqs, self._is_untouched = Contents(batch, {}), {}, False

    def _put(self, name: str, seq: Seq, descriptions: list[tuple[str, str]]) -> None:
        self._seqs[name] = seq
        put(self._contents, name, seq, descriptions)

    def _longest_sample(self, seq: Seq) -> str:
        """Name the longest sample by its index in the dataset, if that is known, and by any file name in the batch."""
        at, count = int(seq.host_lengths.argmax()), len(seq.lengths)
        index = self._context.index_of(at) if self._context and self._is_untouched else None
        lists = {
            name: each for name, each in self._contents.values.items() if isinstance(each, list) and len(each) == count
        }
        label = label_in({name: each[at] for name, each in lists.items()})
        words = f"sample {at} of the batch" if index is None else f"sample {index}"
        return words if label is None else f"{words} ({label})"


def _are_in_step(old: Seq, new: Seq) -> bool:
    """Return whether a result has just the real steps of the field that it replaces."""
    is_padded_alike = old.geometry.batch_axis is None or (old.width == new.width and not old.geometry.left)
    return is_padded_alike and old.lengths.tolist() == new.lengths.tolist()
