"""What a loader state records of the dataset and the additions, so that another loader's state is refused."""

import zlib
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from gpuloader._collate.view import View
from gpuloader._loading.additions import Additions
from gpuloader._sampling.buckets import Buckets


def of_dataset(dataset: Any, view: View | None) -> dict[str, Any]:
    """Values are left out: features computed again on another machine differ in their last bits."""
    sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    identity: dict[str, Any] = {"samples": len(dataset) if sized else None}
    if view is not None:
        sequences = sorted(name for name, spec in view.schema.specs.items() if spec.axes)
        identity["fields"] = sorted(view.schema.fields)
        identity["checksum of the lengths"] = _checksum(*map(view.lengths, sequences))
        identity["checksum of the subset"] = None if view.mapping is None else _checksum(view.mapping)
    return identity


def of_additions(additions: Additions, buckets: Buckets | None) -> dict[str, Any]:
    bucket_by = additions.bucket_by
    if bucket_by is not None and type(bucket_by) not in (str, int):
        bucket_by = f"lengths {_checksum(bucket_by.cpu() if isinstance(bucket_by, torch.Tensor) else bucket_by)}"
    return {
        "seed": None if additions.effective_seed is None else str(additions.effective_seed),
        "bucket_by": bucket_by,
        "max_tokens": additions.max_tokens and int(additions.max_tokens),
        "num_shapes": additions.num_shapes and int(additions.num_shapes),
        "checksum of the planned batch sizes": None if buckets is None else _checksum(buckets.sizes),
        "sort_within_batch": additions.sort_within_batch,
        "crop": {str(key): window for key, window in additions.windows.items()},
    }


def _checksum(*arrays: Any) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(np.asarray(array), "<i8").reshape(-1).data, checksum)
    return f"{checksum:08x}"
