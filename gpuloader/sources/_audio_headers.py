"""Holding an audio file to what its container declares. libsndfile reads a truncated file as a shorter recording."""

import functools
import re
from typing import IO, Literal

from gpuloader._errors import DataError

COPY_AGAIN = "Copy or create the file again."
ENCODE_AGAIN = "If it is whole, encode it again, as with `ffmpeg -i FILE out.flac`."

_HEAD_BYTES = 1024
_UNKNOWN_SIZES = range(0x7FFF0000, 0x80000001)
"""What SoX, LAME and others put in a WAV header when they write to a pipe. FFmpeg puts the largest size."""
_LARGEST_OGG_PAGE = 65_307
_SPHERE_SIZE = re.compile(rb"\n(?:sample_count|sample_n_bytes|channel_count) -\w+ (\d+)")
_MP3_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
"""By whether the version is MPEG-1."""
_MP3_FRAME = 1152


def check_container(file: IO[bytes], size: int) -> None:
    """Raise `DataError` if a WAV, AIFF, SPHERE or Ogg file ends early. FLAC's decoder notices by itself."""
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    if not head:
        raise DataError(f"it is empty. {COPY_AGAIN}")
    if head.startswith(b"version https://git-lfs"):
        raise DataError("it is a Git LFS pointer. Fetch the data with `git lfs pull`.")
    if head.startswith((b"RIFF", b"RF64", b"RIFX", b"FORM")):
        _check_chunks(file, head, size)
    elif head.startswith(b"NIST_1A"):
        _check_sphere(head, size)
    elif head.startswith(b"OggS"):
        _check_ogg(file, size)


def _check_size(claimed: int, present: int) -> None:
    if claimed > present:
        raise DataError(
            f"its header claims {claimed:,} bytes of audio, but {max(present, 0):,} follow. "
            f"It is truncated or damaged. {COPY_AGAIN}"
        )


def _check_chunks(file: IO[bytes], head: bytes, size: int) -> None:
    order: Literal["little", "big"] = "little" if head.startswith((b"RIFF", b"RF64")) else "big"
    whole, start = 8 + int.from_bytes(head[4:8], order), 12
    while True:
        file.seek(start)
        chunk = file.read(8)
        claimed, start = int.from_bytes(chunk[4:], order), start + 8
        if chunk.startswith((b"data", b"SSND")):
            break
        if start >= size or not chunk[:4].strip(b"\0"):  # The chunks lead to no audio, so only the total is known.
            return _check_size(whole - 12, size - 12)
        start += claimed + claimed % 2
    if head.startswith(b"RF64"):
        claimed = int.from_bytes(head[28:36], order)
    elif (claimed in _UNKNOWN_SIZES or claimed == 0xFFFFFFFF) and whole > claimed:
        return None
    if not claimed and size > max(whole, start):
        raise DataError(f"its header claims no audio, but {size - start:,} bytes follow. {ENCODE_AGAIN}")
    return _check_size(claimed, size - start)


def _check_sphere(head: bytes, size: int) -> None:
    if b"embedded-" in head:
        raise DataError("it is compressed SPHERE, which libsndfile cannot decode. Convert it with `sph2pipe -f wav`.")
    if len(found := _SPHERE_SIZE.findall(head)) == 3:
        first, second, third = map(int, found)
        _check_size(first * second * third, size - _HEAD_BYTES)


def _check_ogg(file: IO[bytes], size: int) -> None:
    """The last page must be whole, and be marked as the last."""
    file.seek(max(0, size - _LARGEST_OGG_PAGE))
    tail = file.read()
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise DataError(f"it is truncated: its Ogg stream has no end. {COPY_AGAIN} {ENCODE_AGAIN}")


def check_mp3(data: bytes, claimed: int) -> None:
    """Raise `DataError` unless libsndfile's length, `claimed`, takes in the file's frames, and they are all there.

    That length is exact if the first frame is a tag that gives it. If not, it is a guess from the file's size,
    which does no harm if it is too large.
    """
    start = 0
    while data.startswith(b"ID3", start):  # Its size is written in seven bits to the byte.
        start += 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(data[start + 6 : start + 10]))
    is_exact = any(tag in data[start : start + 44] for tag in (b"Xing", b"Info"))
    found = 0
    while frame := _mp3_frame(data[start : start + 3]):
        start, found = start + frame[0], found + frame[1]
    if start > len(data) or (is_exact and start + 3 > len(data) and found < claimed):
        raise DataError(f"it is truncated: it ends before its last frame does. {COPY_AGAIN}")
    if found > claimed + _MP3_FRAME * (4 if is_exact else 1):  # A tag leaves out itself and the encoder's padding.
        raise DataError(f"it has {found:,} samples, but its header lets only {claimed:,} be decoded. {ENCODE_AGAIN}")


@functools.lru_cache(maxsize=1024)
def _mp3_frame(header: bytes) -> tuple[int, int] | None:
    """The bytes and the samples of a layer III frame, or None if this does not start one."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    version = header[1] >> 3 & 3
    rate = (44100, 48000, 32000, 0)[header[2] >> 2 & 3] >> (2, 16, 1, 0)[version]
    samples, kilobits = _MP3_FRAME if version == 3 else _MP3_FRAME // 2, _MP3_KILOBITS[version == 3][header[2] >> 4]
    return (samples * 125 * kilobits // rate + (header[2] >> 1 & 1), samples) if rate and kilobits else None
