"""Resuming a sampler or an iterable dataset of the user's, by running it again from the epoch's first random state."""

import array
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpuloader._errors import DataError
from gpuloader._order.plan import NEXT_EPOCH_ADVICE, Draws
from gpuloader._random_states import GLOBAL, generators_of, restore, standing_in, states_of


class Replay(Iterator[Any]):
    """An iterator over the batches of `start()`, from position `first`.

    A pass from 0 is only watched, so it draws what it would under torch's loader. A resumed pass runs on the random
    state that was noted, and leaves the caller's alone. A running checksum shows whether the two passes agree. The
    checksum is kept for every position, since batches are taken from here before they are delivered.

    Args:
        start: Starts the sampler or dataset.
        owners: The sampler or dataset, and any other objects whose generators count.
        draws: The epoch's draws, in which a pass from 0 leaves its notes, and a resumed pass finds them.
        first: How many batches to pass over.
        rank: Tells this rank from the others.
        checksum: From a batch and the checksum of the batches before it to the checksum of them all.
    """

    def __init__(
        self,
        start: Callable[[], Iterator[Any]],
        owners: list[Any],
        draws: Draws,
        first: int,
        rank: list[int],
        checksum: Callable[[Any, int], int],
    ) -> None:
        self._own, self._subject = generators_of(owners), type(owners[0]).__name__
        self._first, self._checksum, self._count = first, checksum, 0
        self._private: dict[str, Any] = {}
        """The global generators' states, as a resumed pass has left them."""
        seeded_with = str(torch.initial_seed())
        if not first:
            before = states_of(GLOBAL | self._own)
            self.batches = start()
            moved = [name for name, state in states_of(GLOBAL | self._own).items() if state != before[name]]
            self._notes: dict[str, Any] = {"rank": rank, "seeded with": seeded_with, "sums": array.array("I", [0])}
            self._notes["made"], draws["replay"] = {name: before[name] for name in moved}, self._notes
            return
        self._notes = draws.get("replay", {})
        if self._notes.get("rank") != rank:  # Another rank has other batches, and may have other random numbers.
            self._own, self._notes["sums"] = {}, None
            if self._notes.get("seeded with") != seeded_with:
                self._notes = {}
        self._go_back_to("made")
        with standing_in(self._private):
            self.batches = start()

    def __next__(self) -> Any:
        if not self._count:
            self._begin()
        if not self._private:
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
        expected, found = notes_at(self._notes, self._first)["sums"], 0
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
            found = self._checksum(batch, found) if expected else 0
        if expected and expected != [found]:
            raise DataError(
                f"the {self._subject} does not repeat the first {self._first} batches of the saved epoch, so what is "
                "left of that epoch is not known. Have its __iter__ draw from a generator that it seeds with the "
                f"epoch, and shuffle a copy, not its own list. {NEXT_EPOCH_ADVICE}"
            )
        self._notes.update({"sums from": self._first, "sums": array.array("I", expected) or None})

    def _take(self) -> Any:
        self._count += 1
        if (sums := self._notes.get("sums")) is None:
            return next(self.batches)
        try:
            batch = next(self.batches)
        except Exception:
            sums.append(sums[-1])
            raise
        sums.append(self._checksum(batch, sums[-1]))
        return batch


def notes_at(notes: dict[str, Any], position: int) -> dict[str, Any]:
    """Return a replay's notes as JSON values, with only the checksum of the batches before `position`."""
    at = position - notes.get("sums from", 0)
    return {**notes, "sums from": position, "sums": list((notes.get("sums") or ())[at : at + 1]) if at >= 0 else []}
