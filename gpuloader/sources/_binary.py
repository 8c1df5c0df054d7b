"""The binary files that get mistaken for manifests: how each starts, and what to do with it."""

import re

from gpuloader._errors import DataError

WHAT_IS_READ = "Give a text manifest, or .npy, .npz or .pt files, or recordings."
_AUDIO = "To decode it, pass audio=True, and give it its usual extension if it has another."
_DECOMPRESS = "Decompress it first, as with `{}`."
_DECODE = "Decode it and save the array as .npy, or load it in a Dataset of your own."
_CONVERT = "Save its arrays as .npy, .npz or .pt files, or load it in a Dataset of your own."

# Letters such as "ID3" or "RIFF" could start a manifest, so the patterns go on to bytes that could not.
_KINDS = (
    (rb"\x1f\x8b", "compressed with gzip", _DECOMPRESS.format("gunzip")),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2", _DECOMPRESS.format("bunzip2")),
    (rb"\xfd7zXZ\0", "compressed with xz", _DECOMPRESS.format("unxz")),
    (rb"\]\0\0..\xff{8}", "compressed with LZMA", _DECOMPRESS.format("unlzma")),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _DECOMPRESS.format("unzstd")),
    (rb"(?:RIF[FX]|RF64)....WAVE.{0,8}\0", "WAV audio", _AUDIO),
    (rb"fLaC[\0\x80]", "FLAC audio", _AUDIO),
    (rb"OggS\0", "Ogg audio", _AUDIO),
    (rb"ID3[\x02-\x04]\0|\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{0,64}\0", "MP3 audio", _AUDIO),
    (rb"FORM....AIF[FC].{0,8}\0", "AIFF audio", _AUDIO),
    (rb"NIST_1A\n +\d+\n", "SPHERE audio", _AUDIO),
    (rb"\.snd\0|caff\0\x01|riff\.\x91", "AU, CAF or Wave64 audio", _AUDIO),
    (rb"\0\0..ftyp", "MP4 audio or video", _DECODE),
    (rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xef].{0,16}\0", "an image", _DECODE),
    (rb"\x93NUMPY", "a numpy array", "Rename it to end in .npy."),
    (
        rb"PK\x03\x04",
        "a zip archive",
        "If numpy or torch saved it, rename it to end in .npz or .pt. Save a workbook as CSV, and unpack any other.",
    ),
    (rb".{257}ustar(?:\0|  \0)", "a tar archive", "Unpack it, and give the folder."),
    (rb"\x80[\x02-\x05]", "a pickle", f"If torch saved it, rename it to end in .pt. If not: {_CONVERT}"),
    (rb"\x89HDF\r\n", "an HDF5 file", _CONVERT),
    (rb"PAR1\x15", "a Parquet file", "Rename it to end in .parquet."),
    (rb"ARROW1\0", "an Arrow file", _CONVERT),
)


def refuse_known_kinds(path: str, head: bytes) -> None:
    """Raise `DataError` if a file that starts with `head` is of a binary kind that we can name."""
    for pattern, kind, fix in _KINDS:
        if re.match(pattern, head, re.DOTALL):
            raise DataError(f"{path}: it is {kind}, not text. {fix}")
