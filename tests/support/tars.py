"""Making tars. Importing this skips the test module if soundfile or soxr is missing."""

import io
import json
import tarfile
from pathlib import Path

from tests.support.audio import encoded, noise


def tar(path, members, mode="w", **options):
    """Write (name, bytes) pairs, or a dict of them."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as file:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            file.addfile(info, io.BytesIO(data))
    return str(path)


def clip(n):
    return noise(400 + 37 * n, n)


def speech(numbers, kind="FLAC"):
    """The members of these samples, in WebDataset's layout."""
    members = {}
    for n in numbers:
        members[f"u{n}.{kind.lower()}"] = encoded(clip(n), kind=kind)
        members[f"u{n}.json"] = json.dumps({"text": f"line {n}", "speaker": n % 3}).encode()
    return members
