"""The default process group: this process's place in it, and a way to agree on a number with no collective."""

import time
from typing import Any

import torch

_SECONDS_FOR_RANK_0 = 5.0


def process_group() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def agreed(topic: str, origin: int, proposal: int) -> int | None:
    """Return the one proposal that all ranks get, or None if there is no process group with a store to keep it.

    Rank 0's proposal wins. If rank 0 is late or never asks, the first rank to stop waiting wins, so no rank can hang.

    Args:
        topic: Tells this question from others, and is the same on every rank.
        proposal: This rank's answer.
        origin: What this rank was seeded with. A new origin opens a new round. Asking again does not, so a rank that
            makes one more loader than the others stays in their round.
    """
    rank, ranks = process_group()
    if ranks == 1:
        return None
    try:
        c10d: Any = torch.distributed.distributed_c10d
        store = c10d.PrefixStore(f"gpuloader/{topic}", c10d._get_default_store())
        if not store.check([own := f"rank {rank}/{origin}"]):
            store.set(own, str(store.add(f"rank {rank}", 1)))
        key, deadline = f"round {int(store.get(own))}", time.monotonic() + _SECONDS_FOR_RANK_0
        while rank and not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.01)
        return int(store.compare_set(key, "", str(proposal)))
    except (RuntimeError, ValueError):
        return None
