"""Holding an audio file to what its container declares. libsndfile reads a truncated file as a shorter recording."""

import io
import os
import re
from typing import IO, Any, Literal, NamedTuple

from gpuloader._errors import DataError
from gpuloader.sources._opening import COPY_AGAIN

ENCODE_AGAIN = "If it is whole, encode it again, as with `ffmpeg -i FILE out.flac`."
JOINED = "it is several files joined together, and only the first would be decoded. Join them with SoX or FFmpeg."
TAGS = (b"ID3", b"TAG", b"APETAGEX")

_HEAD_BYTES = 1024
_AFTER_A_TAG = re.compile(rb"(?:3DI.{7})?\0*", re.S)
"""An ID3 tag's footer, and the zeros that taggers leave."""
_CHUNK_NAME = re.compile(rb"\0?([ -~]{4})")
_USUAL_CHUNK = re.compile(rb"LIST|id3 |ID3 |cue |smpl|bext|iXML|_PMX|JUNK|PAD |PEAK|fact")
_FILE_START = re.compile(rb"(?:RIF[FX]|RF64)....WAVE|FORM....AIF|NIST_1A\n|caff\0\x01|riff\.\x91|\.snd\0", re.S)
_UNKNOWN_SIZES = range(0x7FFF0000, 0x80000001)
"""What SoX, LAME and others put in a WAV header when they write to a pipe. FFmpeg puts about the largest size."""
_SPHERE_SIZE = re.compile(rb"\n(?:sample_count|sample_n_bytes|channel_count) -\w+ (\d+)")
_RARE_FORMATS = ("AVR", "MAT4", "MAT5", "MPC2K", "VOC", "WVE")
"""The formats that record a length which only libsndfile's log gives."""


class _Chunks(NamedTuple):
    """How a format lays out its chunks, each a name and a size before the contents."""

    order: Literal["little", "big"]
    first: int = 12
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    counted: int = 0
    """The bytes of a chunk's own header that its size takes in."""


_CHUNKED = {
    b"RIFF": _Chunks("little"),
    b"RF64": _Chunks("little"),
    b"RIFX": _Chunks("big"),
    b"FORM": _Chunks("big"),
    b"caff": _Chunks("big", first=8, size_bytes=8, alignment=1),
    b"riff": _Chunks("little", first=40, name_bytes=16, size_bytes=8, alignment=8, counted=24),
}


def checked_container(file: IO[bytes]) -> IO[bytes]:
    """Return the stream to decode: `file`, or a copy in memory with a mended header.

    Raises `DataError` if the file ends early, or holds audio that would be left out.
    Compressed formats are checked after they are decoded, in `_audio_streams`.
    """
    size = file.seek(0, os.SEEK_END)
    head = _read(file, 0, _HEAD_BYTES)
    if (tag := id3_size(head)) and _read(file, tag, 1) != b"\xff":  # libsndfile passes over a tag only up to an mp3.
        data, start = _read(file, 0, size), 0
        while tag := id3_size(data[start : start + 10]):
            start = _AFTER_A_TAG.match(data, start + tag).end()  # type: ignore[union-attr]
        return checked_container(io.BytesIO(data[start:]))
    if head[:4] in _CHUNKED:
        return _checked_chunks(file, head, size)
    if head.startswith((b".snd", b"dns.")):
        _check_au(file, head, size)
    elif head.startswith(b"NIST_1A"):
        _check_sphere(file, head, size)
    return file


def check_log(sound: Any) -> None:
    """Raise `DataError` if libsndfile noted that a file in one of the rare formats ends early."""
    if sound.format in _RARE_FORMATS:
        counts = re.findall(r"(?:Frames|Cols|Data length) *:? *(\d+)", log := sound.extra_info)
        if "truncated" in log or max(map(int, counts), default=0) > sound.frames * sound.channels:
            raise DataError(f"it is truncated: it ends before its audio does. {COPY_AGAIN}")


def id3_size(head: bytes) -> int:
    """Return the size of the ID3v2 tag that `head` starts with, or 0. It is written in seven bits to the byte."""
    return 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(head[6:10])) if head.startswith(b"ID3") else 0


def _read(file: IO[bytes], start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def _check_size(claimed: int, present: int) -> None:
    if claimed > present:
        raise DataError(
            f"its header claims {claimed:,} bytes of audio, but {max(present, 0):,} follow. "
            f"It is truncated or damaged. {COPY_AGAIN}"
        )


def _checked_chunks(file: IO[bytes], head: bytes, size: int) -> IO[bytes]:
    order, start, name_bytes, size_bytes, alignment, counted = _CHUNKED[kind := head[:4]]
    whole = 0 if kind == b"caff" else int.from_bytes(head[name_bytes:][:size_bytes], order) + (0 if counted else 8)
    while True:
        chunk = _read(file, start, name_bytes + size_bytes)
        claimed, start = max(int.from_bytes(chunk[name_bytes:], order) - counted, 0), start + name_bytes + size_bytes
        if chunk.startswith((b"data", b"SSND", b"BODY")):
            break
        start += claimed + -claimed % alignment
        if start >= size or not chunk[:4].strip(b"\0"):  # The chunks lead to no audio, so only the total is known.
            _check_size(whole - 12, size - 12)
            return file
    is_unknown = claimed in _UNKNOWN_SIZES or 2**32 - 1 - start <= claimed < 2**32
    is_total_right = whole == size and kind in (b"RIFF", b"RIFX")
    if kind == b"RF64":
        whole, claimed = 8 + int.from_bytes(head[20:28], order), int.from_bytes(head[28:36], order)
    elif is_total_right and claimed > size - start and (is_unknown or claimed <= size):  # It may count the header.
        return _with_true_size(file, start, 0, order)
    elif claimed >= 2**63 - 1 - counted or (is_unknown and not start < whole <= claimed):  # The total may have wrapped.
        return file
    _check_size(claimed, size - start)
    end = start + claimed + (-claimed % alignment if counted else 0)  # Many leave out the one byte that pads the rest.
    if end >= size:
        return file
    surplus, least = _surplus(rest := _read(file, end, size - end), _CHUNKED[kind], claimed), max(claimed - start, 0)
    if is_total_right and _USUAL_CHUNK.search(_read(file, start + least, claimed - least)):  # It ends inside a chunk.
        return _with_true_size(file, start, least, order)
    if not surplus:
        return file
    is_inside = whole >= size and not _USUAL_CHUNK.match(rest.removeprefix(b"\0"))
    if is_inside and is_total_right:
        return _with_true_size(file, start, least, order)
    _check_surplus(surplus, claimed, size, is_inside=is_inside)
    return file


def _with_true_size(file: IO[bytes], start: int, least: int, order: Literal["little", "big"]) -> IO[bytes]:
    """Return a copy of a WAV file whose audio, from `start`, runs for `least` bytes and on to any next chunk."""
    rest = _read(file, start, -1)
    starts = (found.start() for found in _USUAL_CHUNK.finditer(rest, least))
    size = next((at for at in starts if at + int.from_bytes(rest[at + 4 : at + 8], order) < len(rest)), len(rest))
    return io.BytesIO(_read(file, 0, start - 4) + size.to_bytes(4, order) + rest)


def _surplus(rest: bytes, chunks: _Chunks, claimed: int) -> int:
    """Count the bytes of `rest`, which follows the `claimed` bytes of audio, that are not chunks, tags or padding."""
    if _FILE_START.search(rest):
        raise DataError(JOINED)
    at = 0
    while name := _CHUNK_NAME.match(rest, at):
        start = name.start(1) + chunks.name_bytes + chunks.size_bytes
        length = int.from_bytes(rest[start - chunks.size_bytes : start], chunks.order) - chunks.counted
        if not 0 < length <= len(rest) - start:  # Audio may read as a name, and silence after it as an empty chunk.
            if _USUAL_CHUNK.fullmatch(name[1]):
                return 0
            break
        at = start + length
    tail = rest[at:].lstrip(b"\0")
    is_silence = not claimed and not at and len(rest) > 1
    return 0 if tail.startswith(TAGS) or (len(tail) <= 8 and not is_silence) else len(rest) - at


def _check_surplus(surplus: int, claimed: int, size: int, *, is_inside: bool) -> None:
    """Refuse audio after a file's declared end, as a recorder that crashed leaves it. A little junk is usual."""
    if surplus and not claimed:
        raise DataError(f"its header claims no audio, but {surplus:,} bytes follow. {ENCODE_AGAIN}")
    if is_inside or surplus > min(_HEAD_BYTES, 16 + claimed // 16):
        raise DataError(
            f"its header leaves out the last {surplus:,} of its {size:,} bytes, which would not be decoded. "
            "If they are audio, mend it with `sox --ignore-length FILE out.flac`."
        )


def _check_au(file: IO[bytes], head: bytes, size: int) -> None:
    order: Literal["little", "big"] = "big" if head.startswith(b".snd") else "little"
    start, claimed = max(int.from_bytes(head[4:8], order), 24), int.from_bytes(head[8:12], order)
    if claimed != 0xFFFFFFFF:
        _check_size(claimed, size - start)
        surplus = _surplus(_read(file, start + claimed, size - start - claimed), _Chunks(order), claimed)
        _check_surplus(surplus, claimed, size, is_inside=False)


def _check_sphere(file: IO[bytes], head: bytes, size: int) -> None:
    if b"embedded-" in head:
        raise DataError("it is compressed SPHERE, which libsndfile cannot decode. Convert it with `sph2pipe -f wav`.")
    if len(found := _SPHERE_SIZE.findall(head)) == 3:
        first, second, third = map(int, found)
        _check_size(claimed := first * second * third, size - _HEAD_BYTES)
        if _FILE_START.match(_read(file, _HEAD_BYTES + claimed, 16)):
            raise DataError(JOINED)
