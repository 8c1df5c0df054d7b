"""Who is calling. The frameworks show a dataset or a loader nothing of themselves, so some workarounds must look."""

import sys
from collections.abc import Iterator
from types import FrameType


def callers(*names: str) -> Iterator[FrameType]:
    """This thread's running functions of these names, the innermost first, however deep they are."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name in names:
            yield frame
        frame = frame.f_back
