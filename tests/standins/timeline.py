"""Stand-in CUDA streams that check happens-before.

Work runs at once, so values are always right. But the timeline assumes the worst of a real GPU: that nothing
has finished until something waits for it. Each stream has a vector clock of the work known to come before its next
operation, and the host has one of the work that it has waited for.
"""

import dataclasses
import itertools
import threading

import torch

_numbers = itertools.count(1)


def _join(into, other):
    into.update({stream: max(time, into.get(stream, 0)) for stream, time in other.items()})


class Stream:
    def __init__(self, timeline, device):
        self.timeline, self.device, self.clock = timeline, device, {}
        self.cuda_stream = 0x1000 * next(_numbers)
        timeline.streams[self.cuda_stream] = self

    def record_event(self):
        return Event(self.timeline, dict(self.clock))

    def wait_event(self, event):
        _join(self.clock, event.clock)

    def wait_stream(self, other):
        _join(self.clock, other.clock)

    def synchronize(self):
        self.timeline.host_waits(self.clock, blocking_call=True)


@dataclasses.dataclass
class Event:
    timeline: "Timeline"
    clock: dict

    def query(self):
        return all(time <= self.timeline.host.get(stream, 0) for stream, time in self.clock.items())

    def synchronize(self):
        self.timeline.host_waits(self.clock)


@dataclasses.dataclass
class Block:
    """An allocation, with the latest time at which each stream read it and wrote it."""

    address: int
    nbytes: int
    owner: Stream | None
    """The stream that torch's allocator would reuse it on. None for page-locked host memory."""
    reads: dict = dataclasses.field(default_factory=dict)
    writes: dict = dataclasses.field(default_factory=dict)
    recorded: set = dataclasses.field(default_factory=set)


class Timeline:
    def __init__(self):
        self.lock = threading.RLock()
        self.streams, self.blocks, self.host = {}, {}, {}
        self.faults, self.syncs, self.forbid_syncs = [], 0, False
        self._copies = []

    def block_at(self, address):
        with self.lock:
            found = [
                each for each in list(self.blocks.values()) if each.address <= address < each.address + each.nbytes
            ]
        return found[0] if found else None

    def operation(self, stream, reads, writes):
        with self.lock:
            _join(stream.clock, self.host)
            now = stream.clock[stream] = stream.clock.get(stream, 0) + 1
            for block in [*reads, *writes]:
                self._expect(block.writes, stream.clock, "used before another stream had finished writing it")
            for block in writes:
                self._expect(block.reads, stream.clock, "overwritten while another stream may be reading it")
                block.writes[stream] = now
            for block in reads:
                block.reads[stream] = now

    def copying_from(self, host_tensor, stream):
        """A queued copy may read its source at any moment until the host has waited for it."""
        raw = host_tensor.contiguous().view(-1).view(torch.uint8) if host_tensor.numel() else host_tensor
        with self.lock:
            self._copies.append((stream, stream.clock[stream], raw, raw.clone()))

    def free(self, address):
        with self.lock:
            block = self.blocks.pop(address)
            known = dict(self.host)
            _join(known, block.owner.clock if block.owner else {})
            for uses in (block.reads, block.writes):
                unprotected = {stream: time for stream, time in uses.items() if stream not in block.recorded}
                self._expect(unprotected, known, "freed while another stream may be using it")

    def host_waits(self, clock, *, blocking_call=False):
        if blocking_call and self.forbid_syncs:
            raise RuntimeError("called a synchronizing CUDA operation")
        with self.lock:
            self.syncs += blocking_call
            _join(self.host, clock)
            pending = []
            for copy in self._copies:
                stream, time, source, snapshot = copy
                if time > self.host.get(stream, 0):
                    pending.append(copy)
                elif not torch.equal(source, snapshot):
                    self.faults.append("pinned memory was overwritten while a copy may be reading it")
            self._copies = pending

    def finish(self, device=None):
        """Wait for every stream of a device, or of all."""
        for stream in list(self.streams.values()):
            if device in (None, stream.device):
                self.host_waits(stream.clock)

    def _expect(self, uses, known, fault):
        if any(time > known.get(stream, 0) for stream, time in uses.items()):
            self.faults.append(f"memory was {fault}")
