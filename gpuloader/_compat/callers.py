"""Recognising the frameworks' functions and classes, for the moments at which they offer a loader no hook.

Functions are compared by their code objects and classes by identity, never by name. No framework is imported here.
Tested by tests/frameworks/test_recognition.py.
"""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.utils.data import Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

FETCH_SAMPLES, FETCH_FROM_SUBSET = _MapDatasetFetcher.fetch.__code__, Subset.__getitems__.__code__


def variables_of(*codes: CodeType | None) -> dict[str, Any] | None:
    """Return the local variables of the innermost running function that has one of these code objects, or None."""
    for frame in frames() if codes else ():
        for code in codes:
            if frame.f_code is code:
                return frame.f_locals
    return None


class Known(NamedTuple):
    """A function or class of a framework's, which may come in several packages."""

    modules: tuple[str, ...]
    name: str

    def found(self) -> list[Any]:
        """Return the function or class from each of the packages that have been imported."""
        found = [sys.modules.get(module) for module in self.modules]
        for attribute in self.name.split("."):
            found = [getattr(each, attribute) for each in found if each is not None and hasattr(each, attribute)]
        return found

    def running(self) -> dict[str, Any] | None:
        """Return the function's local variables if this thread is inside the function, and otherwise None."""
        return variables_of(*(getattr(inspect.unwrap(function), "__code__", None) for function in self.found()))

    def is_type_of(self, value: Any) -> bool:
        return type(value) in self.found()


def frames() -> Iterator[FrameType]:
    """Yield this thread's running functions, from the caller outwards."""
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _accelerate(name: str) -> Known:
    return Known(("accelerate.data_loader",), name)


def _trainer(module: str, name: str) -> Known:
    return Known((f"lightning.pytorch.{module}", f"pytorch_lightning.{module}"), name)


def _fabric(module: str, name: str) -> Known:
    return Known((f"lightning.fabric.{module}", f"lightning_fabric.{module}"), name)


PREPARE = _accelerate("prepare_data_loader")
DEAL_BATCHES = _accelerate("BatchSamplerShard.__init__")
DISPATCH = _accelerate("DataLoaderDispatcher.__iter__")
SLICE_TENSORS = _accelerate("slice_tensors")

TRAIN = Known(("transformers.trainer",), "Trainer._inner_training_loop")
EVALUATE = Known(("transformers.trainer",), "Trainer.evaluation_loop")

BEGIN_EPOCH = _trainer("loops.fit_loop", "_FitLoop.on_advance_start")
SET_UP_DATA = _trainer("loops.fit_loop", "_FitLoop.setup_data")
SAVE_LOOP = _trainer("loops.fit_loop", "_FitLoop.on_save_checkpoint")
LOAD_STATES = _trainer("utilities.combined_loader", "CombinedLoader._load_state_dicts")
FETCH = _trainer("loops.fetchers", "_DataFetcher.__next__")
PREFETCHER = _trainer("loops.fetchers", "_PrefetchDataFetcher")
RECORDER = _trainer("overrides.distributed", "_IndexBatchSamplerWrapper")
UNREPEATED_SAMPLER = _trainer("overrides.distributed", "UnrepeatedDistributedSamplerWrapper")
SET_SAMPLER_EPOCH = _fabric("utilities.data", "_set_sampler_epoch")
SAMPLER_AS_DATASET = _fabric("utilities.distributed", "_DatasetSamplerWrapper")
