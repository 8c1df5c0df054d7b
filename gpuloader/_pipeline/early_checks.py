"""What a loader refuses when it is built, from what its dataset tells without a sample being read."""

from collections.abc import Mapping, Sequence

from gpuloader._batch import Layout
from gpuloader._errors import DataError
from gpuloader._gather.view import View
from gpuloader._ops.op import Op, blamed
from gpuloader._ops.seq import SeqSpec
from gpuloader._schema import twins
from gpuloader._schema.outputs import Outputs, by_batch_name

_WAVEFORM = Layout(time_axis=1, step_shape=())


def check_crops(view: View, crop: Mapping[str, int]) -> None:
    """Refuse two crops that are plainly meant as one window, such as 32 mel frames and 8,192 steps of audio."""
    pairs = [pair for pair in twins.cropped_pairs(view.schema.fields, crop) if crop[pair[0]] != crop[pair[1]]]
    for fine, coarse in twins.crops_in_one_ratio(pairs, crop, view.lengths):
        if view.lengths(coarse).max(initial=0) > crop[coarse]:
            raise twins.separate_windows_error(fine, coarse, crop)


def check_rates(ops: Sequence[Op], sample_rates: Mapping[str, int], outputs: Outputs | None) -> None:
    """Ask a stream's first transforms whether they take waveforms at the rates that its source declares."""
    names = {name: name for name in sample_rates} if outputs is None else by_batch_name(outputs, str)
    rates = {name: sample_rates.get(field) for name, field in names.items()}
    for op in ops:
        if op._takes_waveforms and (rate := rates.get(str(op._field))):
            try:
                op._plan(SeqSpec(str(op._field), _WAVEFORM, rate, 0, str))
            except DataError as error:
                raise blamed(op, error) from None
        rates.pop(str(op._out), None)
