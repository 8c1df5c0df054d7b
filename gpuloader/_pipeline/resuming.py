"""Loading a state: whether it is this loader's, and where the loader goes on if some settings differ."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from gpuloader._errors import DataError
from gpuloader._order.plan import NEXT_EPOCH_ADVICE
from gpuloader._order.progress import Position
from gpuloader._order.ranks import process_group
from gpuloader._order.seeded import SeededOrder
from gpuloader._order.state import EARLIER_RUNS, SHARDED, WHOLE_DRAWS, Run, differing
from gpuloader._pipeline.by_length import REVISION
from gpuloader._pipeline.ordering import Ordering
from gpuloader._pipeline.planner import revisions_of

_SIZES = ("ranks", "batch_size", "max_tokens", "row_length")
"""The settings that may have other values than a state's."""
_FOLLOW_FROM_SIZES = ("batches", "checksum of the planned batch sizes", "revision")


def position_after(
    position: Position,
    saved: Mapping[str, Any],
    ordering: Ordering,
    settings: Callable[[], dict[str, Any]],
    anyway: bool,
) -> Position:
    """Return where a loader goes on from a state, and take on the state's seed if the loader has none of its own.

    Args:
        position: The place that the state describes.
        saved: The state's settings.
        settings: Gives the loader's settings as they are now.
        anyway: Whether to go on whatever differs. The state is then from between epochs.

    Raises:
        DataError: The state cannot be followed. The loader is then as it was.
    """
    order, planning = ordering
    if planning is None or not isinstance(order, SeededOrder):
        _check(position, saved, settings(), can_resize=False, anyway=anyway)
        return position
    seed, revision = planning.seed and dataclasses.replace(planning.seed), planning.revision
    splits_draw = order.splits_draw
    try:
        order.splits_draw = order.planner is not None or not _has_whole_draws(saved)
        if planning.seed is not None and (saved_seed := _seed_in(saved)) is not None:
            planning.seed.value, planning.seed.source = int(saved_seed), "state"
        runs = position.draws.get(EARLIER_RUNS, [])
        for planning.revision in revisions_of(saved.get("revision")):
            if not differing(saved, settings()):
                break
        else:
            planning.revision = REVISION
            _check(position, saved, settings(), can_resize=True, anyway=anyway)
            if position.batch:
                runs, position = [*runs, Run.of(position.batch, saved)], dataclasses.replace(position, batch=0)
        return _in_rest(position, runs, ordering) if runs else position
    except BaseException:
        planning.revision, order.splits_draw = revision, splits_draw
        if seed is not None:
            vars(planning.seed).update(vars(seed))
        raise


def _has_whole_draws(saved: Mapping[str, Any]) -> bool:
    """For stored data only: tell whether each rank of the state's job took a whole weighted draw of its own.

    In a state of version 1, that is so for plain batches. Such a state has no checksum of the weights.
    """
    is_unsplit = saved.get("sampler") == "WeightedRandomSampler" and "checksum of the weights" not in saved
    return bool(saved.get(WHOLE_DRAWS)) or (is_unsplit and process_group()[1] > 1)


def _in_rest(position: Position, runs: list[Run], ordering: Ordering) -> Position:
    """Return the place in the plan of what `runs` left: at `position`, or at that plan's first batch."""
    rest = ordering.rest(position.epoch, runs)
    draws = {**position.draws, EARLIER_RUNS: runs, "end": len(rest.planner)}
    return Position(position.epoch, max(position.batch, rest.planner.first), draws)


def _check(
    position: Position, saved: Mapping[str, Any], settings: dict[str, Any], *, can_resize: bool, anyway: bool
) -> None:
    """Refuse a state, unless only its sizes differ. In mid-epoch, they may only if the loader `can_resize`."""
    names = differing(saved, settings)
    if any(saved.get(name) != settings.get(name) for name in (*_SIZES, "sampler")):
        if essential := differing(_essentials(saved), _essentials(settings)):
            names = [name for name in names if name in essential] or names
        elif can_resize or not position.batch:
            return
        else:
            raise DataError(
                f"the state is from mid-epoch with other settings: {_described(names, saved, settings)}. They can "
                "change there only if the loader plans its own order, as it does with seed= and torch's sequential, "
                f"random, distributed or weighted sampler. Build the loader as it was. {NEXT_EPOCH_ADVICE}"
            )
    if names and not anyway:
        raise DataError(
            f"the state is from another dataset or other settings: {_described(names, saved, settings)}. "
            "Build the loader as it was, or begin a new epoch with set_epoch instead of loading the state."
        )


def _essentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that must not change. A sampler counts for what it draws, not for how ranks split that."""
    kept = {name: value for name, value in settings.items() if name not in (*_SIZES, *_FOLLOW_FROM_SIZES)}
    kept.pop("seed of the order", None)
    budgets = settings.get("max_tokens")
    kept["max_tokens"] = sorted(budgets) if isinstance(budgets, Mapping) else budgets is None
    kept["row_length"], kept["seed"] = settings.get("row_length") is None, _seed_in(settings)
    kind, distributed = str(settings.get("sampler")).removesuffix(SHARDED), settings.get("sampler's settings")
    if "checksum of the weights" in settings:
        kind, distributed = "WeightedRandomSampler", None
    elif kind == "DistributedSampler" and distributed and distributed[1] is None:  # Its own seed goes unused.
        kind, distributed = "RandomSampler" if distributed[0] else "SequentialSampler", None
    return {**kept, "sampler": kind, "sampler's settings": distributed}


def _seed_in(settings: Mapping[str, Any]) -> Any:
    return settings.get("seed") or settings.get("seed of the order")


def _described(names: list[str], saved: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    return "; ".join(f"{name} is {settings[name]!r} here and {saved.get(name)!r} in the state" for name in names)
