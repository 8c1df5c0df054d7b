"""Decoding one recording with soundfile, and resampling it with soxr. Every failure is a `DataError` that names it."""

import contextlib
import dataclasses
import importlib
import io
import os
from collections.abc import Iterator
from typing import IO, Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from gpuloader._dtypes import PCM_SCALE, Pcm
from gpuloader._errors import DataError
from gpuloader.sources._audio_headers import ENCODE_AGAIN, check_log, checked_container
from gpuloader.sources._audio_streams import check_flac, check_mp3, check_ogg
from gpuloader.sources._opening import COPY_AGAIN, File, NotDamage, opened

Waveform = npt.NDArray[np.float32]
Channel = int | Literal["mean", "all"] | None

_CONVERT = "Convert it to WAV, FLAC, MP3, Ogg, SPHERE or AIFF, as with `ffmpeg -i FILE out.flac`."

HIGHEST_RATE = 768_000
ROUNDING_SECONDS = 0.05
"""How far a manifest's rounded times may miss the end of a file."""
_WARM_UP_SECONDS = 1
_MOST_SAMPLES_PER_BYTE = 8192
"""More than any of the formats reaches on silence."""
_USUAL_SAMPLES_PER_BYTE = 32
_MOST_UPSAMPLING = 100
_BLOCK = 1 << 16
_NO_LENGTH = 2**63 - 1
_MOST_REMEMBERED = 1 << 16
_found_sound: set[int] = set()
"""A hash of the place, the size and the time of each lossy file that was checked for a segment."""


class Segment(NamedTuple):
    """A part of a recording, in seconds or in samples at the file's own rate, with a `duration`, a `stop` or neither.

    With no offset the part starts at 0, and a duration in seconds that is about the file's own means the whole file.
    """

    offset: float | None = None
    duration: float | None = None
    stop: float | None = None
    in_samples: bool = False
    channel: float | None = None
    """The index of the channel that the row itself names. It takes the place of the option."""
    fill: float | None = None
    """How many seconds of the `duration` may lie past the file's end. They are filled by reflection, as Lhotse does."""


WHOLE = Segment()


class Recording(NamedTuple):
    """Decoded audio, as `[T]` or `[C, T]`, still at the file's own rate."""

    samples: Waveform
    rate: int
    label: str


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Turns files into waveforms of one rate: `waveform(decode(file, label))`. Errors start with the `label`."""

    sample_rate: int
    channel: Channel
    rate_from: str | None = None
    """The file whose rate all others must have. With None, files of another rate are resampled."""

    @classmethod
    def starting_with(cls, file: File, label: str, channel: Channel) -> "Decoder":
        """Return a decoder that does not resample, for a source whose first recording is `file`."""
        with _opened(file, label) as (sound, _, _):
            return cls(sound.samplerate, channel, label)

    @classmethod
    def resampling(cls, sample_rate: int, channel: Channel) -> "Decoder":
        library("soundfile")
        library("soxr")
        return cls(sample_rate, channel)

    def decode(self, file: File, label: str, segment: Segment = WHOLE, *, streamed: bool = False) -> Recording:
        """Decode a file. If `streamed`, 16-bit audio stays `Pcm` where it can, and FLAC is checked more quickly."""
        channel = self.channel if segment.channel is None else int(segment.channel)
        with _opened(file, label) as (sound, stream, size):
            _check_channels(channel, sound.channels)
            frames = _read(sound, size, segment)
            if sound.format == "FLAC" and len(frames) == sound.frames:
                check_flac(_contents(stream), frames, quickly=streamed)
            elif sound.format in ("MP3", "OGG"):
                _check_lossy(file, stream, sound, remember=segment != WHOLE)
        if missing := _filled(segment, len(frames), sound.samplerate) - len(frames):
            frames = np.pad(frames, ((0, missing), (0, 0)), "reflect")
        scale = np.float32(1 / PCM_SCALE if frames.dtype == np.int16 else 1)
        if channel == "mean" and frames.shape[1] > 1:
            # Column by column, because numpy is slow to reduce a short last axis.
            samples = sum(frames.T[1:], frames[:, 0].astype(np.float32)) * (scale / np.float32(frames.shape[1]))
        else:
            samples = frames.T[channel, None] if isinstance(channel, int) else frames.T
            samples = samples if self.channel == "all" else samples[0]
            if streamed and scale != 1 and sound.samplerate == self.sample_rate:
                return Recording(samples.view(Pcm), sound.samplerate, label)
            samples = np.ascontiguousarray(samples) if scale == 1 else np.multiply(samples, scale, order="C")
        return Recording(samples, sound.samplerate, label)

    def waveform(self, recording: Recording) -> Waveform:
        samples, rate, label = recording
        if rate == self.sample_rate:
            return samples
        self._check_rate(rate, label)
        return np.ascontiguousarray(library("soxr").resample(samples.T, rate, self.sample_rate, "HQ").T)

    def length(self, file: File, label: str, segment: Segment = WHOLE) -> int:
        """Return the length that `waveform` would give, from the file's header. An mp3 with no tag may be shorter."""
        with _opened(file, label) as (sound, _, _):
            _check_channels(self.channel if segment.channel is None else int(segment.channel), sound.channels)
            start, stop = _bounds(segment, sound.frames, sound.samplerate)
        return self.resampled_length(_filled(segment, stop - start, sound.samplerate), sound.samplerate, label)

    def resampled_length(self, length: int, rate: int, label: str) -> int:
        if rate == self.sample_rate:
            return length
        self._check_rate(rate, label)
        return int(length / (rate / self.sample_rate) + 0.5)  # As soxr computes it.

    def _check_rate(self, rate: int, label: str) -> None:
        if self.rate_from is not None:
            raise NotDamage(
                f"{label}: its rate is {rate} Hz, but the first file's is {self.sample_rate} Hz ({self.rate_from}). "
                "Pass sample_rate= to resample them all to one."
            )
        if rate * _MOST_UPSAMPLING < self.sample_rate:
            raise DataError(
                f"{label}: its header gives a rate of {rate} Hz, which is too far below {self.sample_rate} Hz to "
                f"resample. Check sample_rate=. If that is right, the header is damaged. {COPY_AGAIN}"
            )


def _check_channels(channel: Channel, count: int) -> None:
    if channel is None and count > 1:
        fix = "Pass channel=0 for the first, channel='mean' to mix them, or channel='all' to keep them."
        raise NotDamage(f"it has {count} channels. {fix}")
    if isinstance(channel, int) and channel >= count:
        raise NotDamage(
            f"it has no channel {channel}: they count from 0, and it has {count}. Pass a lower channel=, or 'mean'."
        )


def _filled(segment: Segment, length: int, rate: int) -> int:
    """Return the length of a segment of which the file has `length` samples, once any missing end is filled."""
    return round(segment.duration * rate) if segment.fill and segment.duration and length else length


def rate_and_length(file: File, label: str) -> tuple[int, int]:
    with _opened(file, label) as (sound, _, _):
        return sound.samplerate, sound.frames


def channels_in(file: File, label: str) -> int:
    with _opened(file, label) as (sound, _, _):
        return int(sound.channels)


def check_decodes(path: str) -> None:
    """Raise `DataError` unless libsndfile knows the file's format."""
    with _opened(path, path):
        pass


def _contents(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    return stream.read()


def _check_lossy(file: File, stream: IO[bytes], sound: Any, *, remember: bool) -> None:
    """Check a whole mp3 or Ogg file, since a hole shifts all that follows. `remember` spares its other segments."""
    key = None
    if remember and isinstance(file, str):
        key = hash((file, (status := os.stat(file)).st_size, status.st_mtime_ns))
    elif remember and isinstance(file, tuple):  # A member of an archive, which holds its archive's size and time.
        key = hash(file)
    if key not in _found_sound:
        if sound.format == "MP3":
            check_mp3(_contents(stream), sound.frames)
        else:
            check_ogg(_contents(stream))
    if key is not None:
        if len(_found_sound) >= _MOST_REMEMBERED:
            _found_sound.clear()
        _found_sound.add(key)


def library(name: str) -> Any:
    """Import one of the optional libraries, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        name = name.partition(".")[0]
        what, packages, extra = (
            ("Parquet", name, "arrow") if name == "pyarrow" else ("audio", "soundfile soxr", "audio")
        )
        raise ImportError(
            f"reading {what} needs {name}. Run `pip install {packages}`, "
            f'or `pip install ".[{extra}]"` in gpuloader\'s own folder.',
            name=name,
        ) from error


@contextlib.contextmanager
def _opened(file: File, label: str) -> Iterator[tuple[Any, IO[bytes], int]]:
    """Give a `SoundFile` whose header has been checked, with the stream under it and that stream's size."""
    soundfile = library("soundfile")
    with opened(file, label, buffering=0) as given, contextlib.ExitStack() as stack:
        stream = checked_container(given)
        size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        try:
            # With a descriptor, libsndfile reads without calling back into Python. It closes that even if it fails.
            handle = os.dup(stream.fileno()) if isinstance(stream, io.FileIO) else stream
            sound = stack.enter_context(soundfile.SoundFile(handle))
            if sound.frames == _NO_LENGTH and sound.format == "FLAC":
                sound = stack.enter_context(soundfile.SoundFile(stream := _with_length(sound, stream, size)))
            check_log(sound)
            if sound.frames * sound.channels > size * _MOST_SAMPLES_PER_BYTE:
                raise _overstated(sound, size)
            yield sound, stream, size
        except soundfile.LibsndfileError as error:
            raise DataError(
                f"it is truncated, damaged or not audio that libsndfile decodes ({error.error_string.rstrip('.')}). "
                f"{COPY_AGAIN} If it is in another format: {_CONVERT}"
            ) from None


def _with_length(sound: Any, stream: IO[bytes], size: int) -> IO[bytes]:
    """Return a copy of a FLAC file that was written to a pipe, with the length in its header that decoding finds."""
    sound.seekable = lambda: False  # Or soundfile seeks after each read, which fails at the end of such a file.
    block, count = np.empty((_BLOCK // sound.channels, sound.channels), np.int16), 0
    while count <= min(size * _MOST_SAMPLES_PER_BYTE, 2**35) and (found := len(sound.read(out=block))):
        count += found
    data = _contents(stream)
    return io.BytesIO(data[:21] + ((data[21] & 0xF0) << 32 | count).to_bytes(5, "big") + data[26:])


def _overstated(sound: Any, size: int) -> DataError:
    claim = "gives no length" if sound.frames == _NO_LENGTH else f"claims {sound.frames:,} samples"
    return DataError(f"its header {claim}, which its {size:,} bytes do not bear out. {COPY_AGAIN} {ENCODE_AGAIN}")


def _read(sound: Any, size: int, segment: Segment) -> npt.NDArray[Any]:
    """Return a segment as `[T, channels]`: int16 if the file has that, since numpy scales faster than libsndfile."""
    start, stop = _bounds(segment, sound.frames, sound.samplerate)
    # A lossy decoder's output depends on the frames before, so it starts early.
    first = max(0, start - _WARM_UP_SECONDS * sound.samplerate) if sound.format in ("MP3", "OGG") else start
    if first and not sound.seekable():  # As in a WAV file of GSM.
        first = 0
    if first:
        sound.seek(first)
    if (stop - first) * sound.channels > size * _USUAL_SAMPLES_PER_BYTE:
        if not _holds(sound, stop - first):
            raise _overstated(sound, size)
        sound.seek(first)
    sound.seekable = lambda: False  # soundfile would otherwise seek after this last read, and decode some again.
    # Only these may be read as int16: libsndfile would not scale a file of floats.
    frames: npt.NDArray[Any] = sound.read(stop - first, "int16" if sound.subtype == "PCM_16" else "float32", True)
    if first + len(frames) < stop:
        if sound.format != "MP3":
            raise DataError(f"it ends after {first + len(frames):,} of its {sound.frames:,} samples. {COPY_AGAIN}")
        _bounds(segment, first + len(frames), sound.samplerate)  # An mp3's length may have been a guess.
    return frames[start - first :]


def _holds(sound: Any, count: int) -> bool:
    """Tell whether `count` frames follow, without keeping them. Silence does compress that well."""
    block = np.empty((_BLOCK // sound.channels, sound.channels), np.float32)
    with contextlib.suppress(library("soundfile").LibsndfileError):
        while count > 0 and (found := len(sound.read(count, out=block))):
            count -= found
    return count <= 0


def _bounds(segment: Segment, frames: int, rate: int) -> tuple[int, int]:
    offset, duration, stop, in_samples, _, fill = segment
    scale, unit, slack = (1, "samples", 0.0) if in_samples else (rate, "s", fill or ROUNDING_SECONDS)
    length = frames / scale
    if offset is None and stop is None and (duration is None or duration >= length - slack):
        return 0, frames
    offset = offset or 0.0
    end = stop if duration is None else offset + duration
    if (offset and offset >= length) or (end or 0) > length + slack:
        span = f"from {offset:.10g} {unit}" + ("" if end is None else f" to {end:.10g} {unit}")
        raise DataError(
            f"the segment {span} runs past the end of the recording, at {length:.10g} {unit}. "
            "Correct the row, or the unit that segment= gives."
        )
    start = round(offset * scale)
    if duration is not None:
        return start, min(frames, start + round(duration * scale))
    return start, frames if stop is None else min(frames, round(stop * scale))
