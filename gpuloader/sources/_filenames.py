"""Telling from its spelling whether a piece of text names a file."""

import re

ARRAY_SUFFIXES = (".npy", ".npz", ".pt")
_OTHER_FILE = re.compile(r"\.(?:wav|flac|mp3|ogg|opus|m4a|sph|mp4|png|jpe?g|txt|lab|json|pth|pkl|h5|bin)\Z", re.I)
_PATH = re.compile(r"[/\\][^\s/\\]*\.[A-Za-z]\w{1,4}\Z")


def is_array_file(text: str) -> bool:
    return text[-4:].lower().endswith(ARRAY_SUFFIXES)


def is_file(text: str) -> bool:
    """Of any kind. Such a cell is data, never a title or a column's name."""
    return is_array_file(text) or bool(_OTHER_FILE.search(text[-5:]) or _PATH.search(text))
