"""A loader's state: a place in an epoch as JSON values, with the settings under which it holds."""

import base64
import copy
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuloader._errors import DataError, check_version
from gpuloader._order.plan import Draws
from gpuloader._order.progress import Position
from gpuloader._order.replay import notes_at

VERSION = 2
_FORMAT = "gpuloader.DataLoader"
SHARDED = " with shard=True"
"""Ends the name of the sampler in the settings of a loader that has shards."""
WHOLE_DRAWS = "whole draw on each rank"
"""A setting of a loader that goes on from a version 1 state, in which ranks did not split a weighted draw."""
_DAMAGED = "the loader state is damaged; pass what state_dict() returned, unchanged"
_ADDED_LATER = (
    *("checksum of the sampler's choice", "checksum of the streamed subset", "workers"),
    *("revision", "num_samples", "checksum of the weights", "checksum of the sources", WHOLE_DRAWS),
)
"""For stored data only: the settings that a state of version 1 may lack."""

EARLIER_RUNS = "earlier runs"
"""The key in an epoch's draws of its list of `Run`, if the epoch was resumed with other settings."""


class Run(NamedTuple):
    """A part of an epoch that was delivered under other settings. A state has these values as a list."""

    position: int
    """Where the run stopped."""
    batches: int
    """In a whole epoch of these settings."""
    checksum: str | None
    """Of such an epoch's planned batch sizes."""
    revision: int | None
    """None for a state of version 1, which does not say."""
    ranks: int
    batch_size: int | None
    max_tokens: Any
    row_length: int | None
    is_sharded: bool
    sampler: list[Any] | None
    """A distributed sampler's `shuffle`, `seed` and `drop_last`."""

    @classmethod
    def of(cls, position: int, saved: Mapping[str, Any]) -> "Run":
        """Return the run that a state with these settings ends."""
        names = "checksum of the planned batch sizes", "revision", "ranks", "batch_size", "max_tokens", "row_length"
        is_sharded = str(saved.get("sampler")).endswith(SHARDED)
        return _checked_run(
            [position, saved.get("batches"), *map(saved.get, names), is_sharded, saved.get("sampler's settings")]
        )


def _checked_run(values: Any) -> Run:
    try:
        run = Run(*values)
        budgets = run.max_tokens.values() if isinstance(run.max_tokens, Mapping) else [run.max_tokens]
        given = [count for count in (run.batch_size, run.row_length, *budgets) if count is not None]
        given.append(run.batches + 1)  # With `drop_last`, a whole epoch may have no batch.
        if all(type(count) is int and count > 0 for count in (run.position, run.ranks, *given)):
            return run._replace(sampler=None if run.sampler is None else [run.sampler[at] for at in range(3)])
    except (TypeError, LookupError):
        pass
    raise DataError(_DAMAGED)


def state_of(position: Position, settings: Mapping[str, Any], draws_ahead: Draws) -> dict[str, Any]:
    draws = dict(position.draws or draws_ahead)
    if "generator" in draws:  # Compressed only now, since most epochs are never saved.
        draws["generator"] = _compressed(draws["generator"])
    if (replay := draws.pop("replay", None)) and position.batch:
        draws["replay"] = _compressed(json.dumps(notes_at(replay, position.batch)).encode())
    if EARLIER_RUNS in draws:
        draws[EARLIER_RUNS] = [copy.deepcopy(list(run)) for run in draws[EARLIER_RUNS]]
    place = {"epoch": int(position.epoch), "position": position.batch, "draws": draws}
    return {"format": _FORMAT, "version": VERSION, **place, "settings": copy.deepcopy(dict(settings))}


def read_state(state: Any) -> tuple[Position, Mapping[str, Any]]:
    """Return the place that a state describes, and the settings that it was saved under."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise DataError("this is not a gpuloader.DataLoader state; pass what state_dict() returned")
    if state.get("version") != 1:  # Version 2 only added keys.
        check_version("loader state", state.get("version"), VERSION)
    epoch, batch, draws, saved = (state.get(key) for key in ("epoch", "position", "draws", "settings"))
    counts_are_sound = all(type(count) is int and count >= 0 for count in (epoch, batch))
    if not (counts_are_sound and isinstance(draws, Mapping) and isinstance(saved, Mapping)):
        raise DataError(_DAMAGED)
    position = Position(state["epoch"], state["position"], dict(draws))
    try:
        if int(saved.get("seed") or 0) < 0:
            raise ValueError
        # An iterable dataset may give more batches than its length says. The rest of an epoch may have none.
        limit = saved.get("batches") or 0 if position.end is None else position.end + 1
        if saved.get("samples") is not None and 0 < limit <= position.batch:
            raise ValueError
        if EARLIER_RUNS in draws:
            position.draws[EARLIER_RUNS] = [_checked_run(run) for run in draws[EARLIER_RUNS] or [None]]
        if "generator" in draws:
            position.draws["generator"] = _decompressed(draws["generator"])
        if "replay" in draws:
            position.draws["replay"] = dict(json.loads(_decompressed(draws["replay"])))
    except (TypeError, ValueError, zlib.error):
        raise DataError(_DAMAGED) from None
    return position, saved


def differing(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the `settings` that have another value in a state's."""
    return [
        name for name in settings if saved.get(name) != settings[name] and (name in saved or name not in _ADDED_LATER)
    ]


def _compressed(raw: bytes) -> str:
    return base64.b64encode(zlib.compress(raw, 1)).decode()


def _decompressed(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
