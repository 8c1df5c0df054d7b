"""Resuming a sampler or an iterable dataset of the user's: it runs again from the epoch's first random state."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gpuloader._errors import DataError
from gpuloader._order.plan import NEXT_EPOCH_ADVICE, Draws
from gpuloader._order.random_states import GLOBAL, generators_of, restore, standing_in, states_of


class Replay(Iterator[Any]):
    """The batches of `start()`, from position `first`.

    A pass from 0 is only watched, so it draws what it would under torch's loader. A resumed pass runs on the random
    state that was noted, and leaves the caller's alone. Checksums of the first batches show whether it is the same.

    Args:
        owners: The sampler or dataset, and any other objects whose generators count.
        rank: Tells this rank from the others.
        checked: How many batches get a checksum.
        content: Picks what to check of a batch.
    """

    def __init__(
        self,
        start: Callable[[], Iterator[Any]],
        owners: list[Any],
        draws: Draws,
        first: int,
        rank: list[int],
        checked: int,
        content: Callable[[Any], Any] = lambda batch: batch,
    ) -> None:
        self._own, self._subject = generators_of(owners), type(owners[0]).__name__
        self._first, self._checked, self._content, self._count = first, checked, content, 0
        self._is_plain = False
        """Whether there is nothing left to note or to stand in for."""
        self._private: dict[str, Any] = {}
        """The global generators' states, as a resumed pass has left them."""
        seeded_with = str(torch.initial_seed())
        if not first:
            before = states_of(GLOBAL | self._own)
            self.batches = start()
            moved = [name for name, state in states_of(GLOBAL | self._own).items() if state != before[name]]
            self._notes: dict[str, Any] = {"rank": rank, "seeded with": seeded_with, "checksums": []}
            self._notes["made"], draws["replay"] = {name: before[name] for name in moved}, self._notes
            return
        self._notes = draws.get("replay", {})
        if self._notes.get("rank") != rank:  # Another rank has other batches, and may have other random numbers.
            self._own, self._checked = {}, 0
            if self._notes.get("seeded with") != seeded_with:
                self._notes = {}
        self._go_back_to("made")
        with standing_in(self._private):
            self.batches = start()

    def __next__(self) -> Any:
        if self._is_plain:
            return next(self.batches)
        if not self._count:
            self._begin()
        if not self._private:
            self._is_plain = self._count >= self._checked
            return self._take()
        with standing_in(self._private):
            return self._take()

    def _begin(self) -> None:
        if not self._first:
            self._notes["begun"] = states_of(GLOBAL | self._own)
            return
        self._go_back_to("begun")
        batches, self.batches, self._count = self.batches, iter(()), self._first  # A refused pass has no batches.
        with standing_in(self._private):
            self._read_past(batches)
        self.batches = batches
        if self._private == states_of(GLOBAL):  # The caller has restored the same state, and goes on as it did before.
            self._private = {}

    def _go_back_to(self, moment: str) -> None:
        noted = self._notes.get(moment, {})
        restore(self._own, noted)
        self._private |= {name: noted[name] for name in GLOBAL if name in noted}

    def _read_past(self, batches: Iterator[Any]) -> None:
        checksums = self._notes["checksums"] if self._checked else []
        for count in range(self._first):
            try:
                batch = next(batches)
            except StopIteration:
                problem = f"the state is {self._first} batches into an epoch, but the {self._subject} has only {count}"
                raise DataError(f"{problem}. {NEXT_EPOCH_ADVICE}") from None
            except Exception:
                if count + 1 == self._first:
                    raise
                continue  # It may have failed in the first run too, and been passed over.
            if count < len(checksums) and checksums[count] != _checksum(self._content(batch)):
                raise DataError(
                    f"the {self._subject} does not repeat batch {count} of the saved epoch, so what is left of that "
                    "epoch is not known. Have its __iter__ draw from a generator that it seeds with the epoch, and "
                    f"shuffle a copy, not its own list. {NEXT_EPOCH_ADVICE}"
                )

    def _take(self) -> Any:
        count, self._count = self._count, self._count + 1
        batch = next(self.batches)
        if count < self._checked and count == len(self._notes["checksums"]):
            self._notes["checksums"].append(_checksum(self._content(batch)))
        return batch


def _checksum(value: Any, checksum: int = 0, depth: int = 8) -> int:
    """Of the wide integers and the text. Signals are left out, since augmentation and other machines change them."""
    if type(value) is torch.Tensor and value.dtype in (torch.int32, torch.int64):
        value = value.numpy() if value.is_cpu and value.layout == torch.strided and not value.is_nested else None
    if isinstance(value, np.ndarray | np.integer):
        return zlib.crc32(value.tobytes(), checksum) if value.dtype.kind in "iu" and value.itemsize >= 4 else checksum
    if type(value) in (int, str) or (type(value) in (list, tuple) and set(map(type, value)) <= {int, str}):
        return zlib.crc32(ascii(value).encode(), checksum)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    for item in items if depth else ():
        checksum = _checksum(item, checksum, depth - 1)
    return checksum
