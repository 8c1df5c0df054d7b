"""Holding an audio file to what its container declares. libsndfile reads a truncated file as a shorter recording."""

import functools
import re
import zlib
from typing import IO, Literal

from gpuloader._errors import DataError

COPY_AGAIN = "Copy or create the file again."
ENCODE_AGAIN = "If it is whole, encode it again, as with `ffmpeg -i FILE out.flac`."

_JOINED = "it is several files joined together, and only the first would be decoded. Join them with SoX or FFmpeg."
_HOLED = f"it is damaged, so part of its audio would be left out. {COPY_AGAIN}"

_HEAD_BYTES = 1024
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_CHUNK_NAME = re.compile(rb"\0?(?!RIFF|FORM)[ -~]{4}")
_FLAC_STARTS = (b"fLaC\0\0\0\x22", b"fLaC\x80\0\0\x22")
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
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
    if size - max(whole, start + claimed) > _HEAD_BYTES and not head.startswith(b"RF64"):
        _check_surplus(file, max(whole, start + claimed), size, order)
    return _check_size(claimed, size - start)


def _check_surplus(file: IO[bytes], end: int, size: int, order: Literal["little", "big"]) -> None:
    """Tags and zeros may follow the declared end. So does audio, if a recorder stopped before updating the header."""
    file.seek(end)
    rest = file.read(_HEAD_BYTES)
    name = _CHUNK_NAME.match(rest)
    is_chunk = name and int.from_bytes(rest[name.end() :][:4], order) < size - end
    if any(rest) and not is_chunk and not rest.lstrip(b"\0").startswith(_TAGS):
        raise DataError(
            f"its header leaves out the last {size - end:,} of its {size:,} bytes, which would not be decoded. "
            "If they are audio, mend it with `sox --ignore-length FILE out.flac`."
        )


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


def check_stream(data: bytes, kind: str, claimed: int) -> None:
    """Raise `DataError` if libsndfile would pass over some of the audio in a compressed file."""
    if kind == "MP3":
        _check_mp3(data, claimed)
    elif kind == "OGG":
        _check_pages(data)
    elif sum(map(data.count, _FLAC_STARTS)) > 1:
        raise DataError(_JOINED)


def _check_pages(data: bytes) -> None:
    start, has_begun = 0, False
    while data.startswith(b"OggS", start) and len(header := data[start : start + 27]) == 27:
        end = start + 27 + header[26] + sum(data[start + 27 : start + 27 + header[26]])
        # Ogg's checksum is zlib's with the bits in the other order, and without its inversions.
        page = (header[:22] + bytes(4) + data[start + 26 : end]).translate(_REVERSED_BITS)
        checksum = zlib.crc32(page, 0xFFFFFFFF) ^ 0xFFFFFFFF
        if checksum.to_bytes(4, "big").translate(_REVERSED_BITS) != header[22:26]:
            raise DataError(_HOLED)
        if has_begun and header[5] & 2:  # It is the first page of a stream.
            raise DataError(_JOINED)
        start, has_begun = end, not header[5] & 2
    if data.find(b"OggS\0", start) >= 0:
        raise DataError(_HOLED)


def _check_mp3(data: bytes, claimed: int) -> None:
    """Raise `DataError` unless libsndfile's length, `claimed`, takes in the file's frames, and they are all there.

    That length is exact if the first frame is a tag that gives it. If not, it is a guess from the file's size,
    which does no harm if it is too large.
    """
    start = 0
    while data.startswith(b"ID3", start):  # Its size is written in seven bits to the byte.
        start += 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(data[start + 6 : start + 10]))
    is_exact = any(tag in data[start : start + 44] for tag in (b"Xing", b"Info"))
    found = 0
    while True:
        while frame := _mp3_frame(data[start : start + 3]):
            start, found = start + frame[0], found + frame[1]
        if not found or (resumed := _next_mp3_frames(data, start)) is None:
            break
        if not data.startswith(_TAGS, start):  # Files that were joined have their tags between them.
            raise DataError(_HOLED)
        start = resumed
    if start > len(data) or (is_exact and start + 3 > len(data) and found < claimed):
        raise DataError(f"it is truncated: it ends before its last frame does. {COPY_AGAIN}")
    if found > claimed + _MP3_FRAME * (4 if is_exact else 1):  # A tag leaves out itself and the encoder's padding.
        raise DataError(f"it has {found:,} samples, but its header lets only {claimed:,} be decoded. {ENCODE_AGAIN}")


def _next_mp3_frames(data: bytes, start: int) -> int | None:
    """Where three frames next follow each other, which a tag's bytes do not by chance."""
    while (start := data.find(b"\xff", start + 1)) > 0:
        end, count = start, 0
        while count < 3 and (frame := _mp3_frame(data[end : end + 3])):
            end, count = end + frame[0], count + 1
        if count == 3:
            return start
    return None


@functools.lru_cache(maxsize=1024)
def _mp3_frame(header: bytes) -> tuple[int, int] | None:
    """The bytes and the samples of a layer III frame, or None if this does not start one."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    version = header[1] >> 3 & 3
    rate = (44100, 48000, 32000, 0)[header[2] >> 2 & 3] >> (2, 16, 1, 0)[version]
    samples, kilobits = _MP3_FRAME if version == 3 else _MP3_FRAME // 2, _MP3_KILOBITS[version == 3][header[2] >> 4]
    return (samples * 125 * kilobits // rate + (header[2] >> 1 & 1), samples) if rate and kilobits else None
