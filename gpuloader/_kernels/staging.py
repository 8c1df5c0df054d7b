"""The buffers in which fields that live on the host cross to a GPU. launch.c fills them."""

import collections
from typing import Any

import torch

from gpuloader import _runtime

_BUFFERS = 2
"""One buffer is copied from while the other is filled."""


class Staging:
    """The page-locked buffers of one iterator."""

    def __init__(self) -> None:
        self._in_flight: collections.deque[tuple[torch.Tensor, Any, torch.device]] = collections.deque()
        self._spent: dict[torch.device, Any] = {}
        """A finished event for each device, since making an event costs more than recording one again."""

    def free_buffer(self, nbytes: int, device: torch.device) -> torch.Tensor:
        """Return a buffer of at least `nbytes`. If all are in flight, the host waits for the oldest one's copy."""
        if len(self._in_flight) == _BUFFERS:
            buffer, copied, its_device = self._in_flight.popleft()
            # A queued copy keeps its source from being freed, not from being overwritten.
            _runtime.wait_on_host(copied)
            self._spent[its_device] = copied
            if buffer.numel() >= nbytes:
                return buffer
        return _runtime.staging_bytes(1 << (nbytes - 1).bit_length(), device)  # As torch would round it.

    def send(self, buffer: torch.Tensor, destination: torch.Tensor) -> None:
        """Queue one copy of as much of `buffer` as `destination` holds."""
        destination.copy_(buffer[: destination.numel()], non_blocking=True)
        device = destination.device
        self._in_flight.append((buffer, _runtime.record_event(device, self._spent.pop(device, None)), device))
