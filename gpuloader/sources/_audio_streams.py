"""Holding compressed audio to its own frames and checksums. libsndfile passes over those that it cannot use."""

import functools
import hashlib
import re
import sys
import zlib
from typing import Any

import numpy as np
import numpy.typing as npt

from gpuloader._errors import DataError
from gpuloader.sources._audio_headers import ENCODE_AGAIN, JOINED, TAGS, id3_size
from gpuloader.sources._opening import COPY_AGAIN

_HOLED = f"it is damaged, so part of its audio would be left out. {COPY_AGAIN}"
_FLAC_STARTS = (b"fLaC\0\0\0\x22", b"fLaC\x80\0\0\x22")
_FLAC_WORD = int.from_bytes(b"fLaC", "little")
_FLAC_BLOCK = re.compile(rb".*(\xff\xf8.[\x08\x0c\x18\x1c\x88\x8c\x98\x9c\xa8\xac].{,8})", re.S)
"""Matches up to the last header of a block of one or two channels, in 16 or 24 bits."""
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MP3_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
"""The bit rates, by whether the version is MPEG-1."""
_MP3_FRAME = 1152


def check_flac(data: bytes, frames: npt.NDArray[Any], *, quickly: bool = False) -> None:
    """Raise `DataError` unless `frames`, as int16 or float32, are all the audio that the file's checksum covers.

    That checksum adds a third to the time of decoding. `quickly` spares it where libFLAC's own checks are enough.
    """
    # numpy looks for a second start several times as fast as `find` does.
    words = (np.frombuffer(data, "<u4", (len(data) - first) // 4, first) for first in range(4, 8))
    if any((each == _FLAC_WORD).any() for each in words) and sum(map(data.count, _FLAC_STARTS)) > 1:
        raise DataError(JOINED)
    if data.startswith(_FLAC_STARTS) and any(checksum := data[26:42]) and not (quickly and _is_whole(data, frames)):
        bits = (int.from_bytes(data[20:22], "big") >> 4 & 31) + 1
        if frames.dtype != np.int16:
            frames = (frames * 2.0 ** (bits - 1)).astype("<i4").view(np.uint8).reshape(-1, 4)[:, : (bits + 7) // 8]
        if hashlib.md5(np.ascontiguousarray(frames).data, usedforsecurity=False).digest() != checksum:
            raise DataError(f"it decodes to other audio than its checksum describes. {COPY_AGAIN} {ENCODE_AGAIN}")


def _is_whole(data: bytes, frames: npt.NDArray[Any]) -> bool:
    """Tell whether a FLAC file that libFLAC decoded without an error is sure to have given all its audio.

    libFLAC holds each block to a CRC. But it puts silence in the place of missing blocks, and libsndfile stops at the
    length in the header, which has no CRC. So no block may look silent, and the last must end at that length.
    """
    block = int.from_bytes(data[8:10], "big")
    if block < 16 or data[8:10] != data[10:12] or not 0 < len(frames) <= block * sys.maxunicode:
        return False
    last, rest = divmod(len(frames) - 1, block)
    if not frames[: last * block].reshape(last, block * frames.shape[1])[:, :: block // 16].any(axis=1).all():
        return False
    # A block's header has its number in UTF-8, and its size as a code or, less one, in the bytes after the number.
    number, header = chr(last).encode("utf-8", "surrogatepass"), found[1] if (found := _FLAC_BLOCK.match(data)) else b""
    if header[4 : 4 + len(number)] != number:
        return False
    if (code := header[2] >> 4) in (6, 7):
        return int.from_bytes(header[4 + len(number) :][: code - 5], "big") == rest
    return rest + 1 == (192 if code == 1 else 144 << code if code < 6 else 1 << code)


def check_ogg(data: bytes) -> None:
    """Raise `DataError` unless the pages are sound, and make one stream that has its end and lacks none."""
    start, has_begun, has_ended, numbers = 0, False, False, dict[bytes, int]()
    while data.startswith(b"OggS", start) and len(header := data[start : start + 27]) == 27:
        end = start + 27 + header[26] + sum(data[start + 27 : start + 27 + header[26]])
        if end > len(data):
            break
        # Ogg's checksum is zlib's with the bits in the other order, and without its inversions.
        page = (header[:22] + bytes(4) + data[start + 26 : end]).translate(_REVERSED_BITS)
        checksum = zlib.crc32(page, 0xFFFFFFFF) ^ 0xFFFFFFFF
        if checksum.to_bytes(4, "big").translate(_REVERSED_BITS) != header[22:26]:
            raise DataError(_HOLED)
        if has_begun and header[5] & 2:  # It is the first page of a stream.
            raise DataError(JOINED)
        serial, number = header[14:18], int.from_bytes(header[18:22], "little")
        # A recording of a live stream has its headers, and then starts at any page.
        if serial in numbers and number != numbers[serial] + 1:
            raise DataError(_HOLED)
        if any(header[6:14]):
            numbers[serial] = number
        start, has_begun, has_ended = end, not header[5] & 2, bool(header[5] & 4)
    if not has_ended:
        raise DataError(f"it is truncated or damaged: its Ogg stream has no end. {COPY_AGAIN} {ENCODE_AGAIN}")
    if data.find(b"OggS\0", start) >= 0:
        raise DataError(_HOLED)


def check_mp3(data: bytes, claimed: int) -> None:
    """Raise `DataError` unless libsndfile's length, `claimed`, takes in the file's frames, and they are all there.

    That length is exact if the first frame is a tag that gives it. If not, it is a guess from the file's size,
    which does no harm if it is too large.
    """
    start = 0
    while size := id3_size(data[start : start + 10]):
        start += size
    is_exact = any(tag in data[start : start + 44] for tag in (b"Xing", b"Info"))
    found = 0
    while True:
        while frame := _mp3_frame(data[start : start + 3]):
            start, found = start + frame[0], found + frame[1]
        if not found or (resumed := _next_mp3_frames(data, start)) is None:
            break
        if not data.startswith(TAGS, start):  # Files that were joined have their tags between them.
            raise DataError(_HOLED)
        start = resumed
    if start > _end_of_audio(data) or (is_exact and 0 < found < claimed):
        raise DataError(f"it is truncated: it ends before its last frame does. {COPY_AGAIN}")
    if found > claimed + _MP3_FRAME * (4 if is_exact else 1):  # A tag leaves out itself and the encoder's padding.
        raise DataError(f"it has {found:,} samples, but its header lets only {claimed:,} be decoded. {ENCODE_AGAIN}")


def _end_of_audio(data: bytes) -> int:
    """Return where the tags at the end of an mp3 start. A tagger adds them to a cut file as to any other."""
    end = len(data) - 128 * (data[-128:-125] == b"TAG")
    if (footer := data[max(end - 32, 0) : end]).startswith(b"APETAGEX"):
        end -= int.from_bytes(footer[12:16], "little") + 32 * (footer[23:24] >= b"\x80")
    return end


def _next_mp3_frames(data: bytes, start: int) -> int | None:
    """Return where three frames next follow each other, which a tag's bytes do not by chance."""
    while (start := data.find(b"\xff", start + 1)) > 0:
        end, count = start, 0
        while count < 3 and (frame := _mp3_frame(data[end : end + 3])):
            end, count = end + frame[0], count + 1
        if count == 3:
            return start
    return None


@functools.lru_cache(maxsize=1024)
def _mp3_frame(header: bytes) -> tuple[int, int] | None:
    """Return the bytes and the samples of a layer III frame, or None if `header` does not start one."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    version = header[1] >> 3 & 3
    rate = (44100, 48000, 32000, 0)[header[2] >> 2 & 3] >> (2, 16, 1, 0)[version]
    samples, kilobits = _MP3_FRAME if version == 3 else _MP3_FRAME // 2, _MP3_KILOBITS[version == 3][header[2] >> 4]
    return (samples * 125 * kilobits // rate + (header[2] >> 1 & 1), samples) if rate and kilobits else None
