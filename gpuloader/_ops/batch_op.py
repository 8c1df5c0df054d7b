"""`BatchOp`, the base of a built-in transform whose result is a whole new batch."""

from collections.abc import Callable
from typing import Any

from gpuloader._batch import Geometry
from gpuloader._gather.shaping import Rows
from gpuloader._ops.contents import Contents
from gpuloader._ops.op import Op
from gpuloader._ops.seq import Seq


class BatchOp(Op):
    """An op that reads several sequences and makes a new batch of them, in place of `_plan` and `_apply`."""

    _makes_batch = True

    def _inputs(self, contents: Contents, read: Callable[[str, Geometry], Seq]) -> dict[str, Seq]:
        """Return the sequences that `_batch` needs, or raise a `DataError` for a batch that the op cannot take.

        A loader first asks when it is built, about a batch without data whose one sample is the dataset's longest.
        """
        raise NotImplementedError

    def _batch(self, seqs: dict[str, Seq], rows: Rows | None) -> Any:
        """Return the new batch. `rows` is what the loader planned, if it has `row_length`."""
        raise NotImplementedError
