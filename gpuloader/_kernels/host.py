"""The host executor: gather.c, if it was built when the package was installed."""

from collections.abc import Sequence

import torch

from gpuloader._kernels import wire
from gpuloader._kernels.description import Gather

try:
    from gpuloader._kernels._host import gather as _gather
except ImportError:
    BUILT = False
else:
    BUILT = True


def run(gathers: Sequence[Gather], device: torch.device) -> None:
    """Write the gathers' outputs, on as many threads as torch may use."""
    _gather(wire.pack(gathers), torch.get_num_threads())
