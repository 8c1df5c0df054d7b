"""Making a batch on a side stream, so that its copy to the GPU overlaps the training step before it."""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gpuloader import _runtime
from gpuloader._batch import tensors_in

_T = TypeVar("_T")
_STEPS_AHEAD = 3
"""How many batches the host may hand over that the GPU has not reached. Each batch holds its memory until then."""


class Prefetcher:
    """A loader's side streams. They are kept across epochs, because torch's allocator caches memory by stream.

    The side streams wait for no upload, since an upload is complete when it returns.
    """

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._reached: collections.deque[tuple[Any, torch.device]] = collections.deque()
        self._spent: dict[torch.device, Any] = {}
        """Events to use again, since making an event costs more than recording it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, ()

    def start(self, device: torch.device, make: Callable[..., _T], *arguments: Any) -> tuple[_T, Any]:
        """Call `make` on the side stream, and return its result and an event. Use the batch only after `hand_over`."""
        side = self._streams.get(device) or self._streams.setdefault(device, _runtime.new_stream(device))
        usual = _runtime.current_stream(device)
        _runtime.switch_stream(side, device)
        try:
            if not torch.is_inference_mode_enabled():
                return make(*arguments), self._record_event(device)
            with torch.inference_mode(False):  # The batch may be for a later call, on which this must leave no mark.
                return make(*arguments), self._record_event(device)
        finally:
            _runtime.switch_stream(usual, device)

    def hand_over(self, batch: Any, made: Any, device: torch.device) -> None:
        """Give `batch` to the current stream, which then waits for the event `made`."""
        _runtime.wait_on_device(made, device)
        # The memory belongs to the side stream, which would otherwise reuse it as soon as it is freed.
        _runtime.keep_for_current_stream(tensors_in(batch), device)
        self._reached.append((_runtime.record_event(device, made), device))
        if len(self._reached) > _STEPS_AHEAD:
            event, its_device = self._reached.popleft()
            _runtime.wait_on_host(event)
            self._spent[its_device] = event

    def _record_event(self, device: torch.device) -> Any:
        return _runtime.record_event(device, self._spent.pop(device, None))
