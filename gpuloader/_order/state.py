"""A loader's state: a place in an epoch as JSON values, with the settings under which it holds."""

import base64
import copy
import json
import zlib
from collections.abc import Mapping
from typing import Any

from gpuloader._errors import DataError, check_version
from gpuloader._order.plan import Draws
from gpuloader._order.progress import Position
from gpuloader._order.replay import notes_at

VERSION = 1
_FORMAT = "gpuloader.DataLoader"
_DAMAGED = "the loader state is damaged; pass what state_dict() returned, unchanged"
_ADDED_LATER = ("checksum of the sampler's choice", "checksum of the streamed subset", "workers")
"""For stored data only: the settings that a state may lack."""


def state_of(position: Position, settings: Mapping[str, Any], draws_ahead: Draws) -> dict[str, Any]:
    draws = dict(position.draws or draws_ahead)
    if "generator" in draws:  # Compressed only now, since most epochs are never saved.
        draws["generator"] = _compressed(draws["generator"])
    if (replay := draws.pop("replay", None)) and position.batch:
        draws["replay"] = _compressed(json.dumps(notes_at(replay, position.batch)).encode())
    place = {"epoch": int(position.epoch), "position": position.batch, "draws": draws}
    return {"format": _FORMAT, "version": VERSION, **place, "settings": copy.deepcopy(dict(settings))}


def read_state(state: Any) -> tuple[Position, Mapping[str, Any]]:
    """Return the place that a state describes, and the settings that it was saved under."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise DataError("this is not a gpuloader.DataLoader state; pass what state_dict() returned")
    check_version("loader state", state.get("version"), VERSION)
    epoch, batch, draws, saved = (state.get(key) for key in ("epoch", "position", "draws", "settings"))
    counts_are_sound = all(type(count) is int and count >= 0 for count in (epoch, batch))
    if not (counts_are_sound and isinstance(draws, Mapping) and isinstance(saved, Mapping)):
        raise DataError(_DAMAGED)
    position = Position(state["epoch"], state["position"], dict(draws))
    try:
        if int(saved.get("seed") or 0) < 0:
            raise ValueError
        # An iterable dataset may give more batches than its length says.
        if saved.get("samples") is not None and 0 < (saved.get("batches") or 0) <= position.batch:
            raise ValueError
        if "generator" in draws:
            position.draws["generator"] = _decompressed(draws["generator"])
        if "replay" in draws:
            position.draws["replay"] = dict(json.loads(_decompressed(draws["replay"])))
    except (TypeError, ValueError, zlib.error):
        raise DataError(_DAMAGED) from None
    return position, saved


def differences(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is {value!r} here and {saved.get(name)!r} in the state"
        for name, value in settings.items()
        if saved.get(name) != value and (name in saved or name not in _ADDED_LATER)
    ]


def _compressed(raw: bytes) -> str:
    return base64.b64encode(zlib.compress(raw, 1)).decode()


def _decompressed(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
