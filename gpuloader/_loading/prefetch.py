"""Making a batch on a side stream, so that its copy to the GPU overlaps the training step before it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gpuloader import _runtime
from gpuloader._batch import tensors_in


class InFlight(NamedTuple):
    """A batch that the consumer's stream must not touch until it is handed over."""

    batch: Any
    device: torch.device
    made: Any

    def hand_over(self) -> Any:
        _runtime.wait_on_device(self.made, self.device)
        # The memory belongs to the side stream, which would otherwise reuse it as soon as it is freed.
        _runtime.keep_for_current_stream(tensors_in(self.batch), self.device)
        return self.batch


class SideStreams:
    """One for each loader, kept across epochs, because torch's allocator caches memory stream by stream.

    They wait for no upload: those are complete when they return.
    """

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SideStreams, ()

    def start(self, device: torch.device, make: Callable[[], Any]) -> InFlight:
        if device not in self._streams:
            self._streams.setdefault(device, _runtime.new_stream(device))
        with _runtime.using(self._streams[device]):
            return InFlight(make(), device, _runtime.record_event(device))
