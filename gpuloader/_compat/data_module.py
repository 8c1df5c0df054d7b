"""One base class for `lightning` and `pytorch_lightning`, whose trainers each accept only their own data modules.

Tested by tests/frameworks/test_datamodule.py.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ModuleNotFoundError("gpuloader.lightning needs Lightning; run: pip install lightning", name="lightning")


class _Inherited:
    """A descriptor that gives a hook as the attached trainer's own package defines it.

    A trainer takes the other package's copy for an override, and then ignores the `LightningModule`'s hook.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type) -> Any:
        trainer = getattr(module, "trainer", None)
        package = next((each for each in _PACKAGES if isinstance(trainer, each.Trainer)), _PACKAGES[0])
        return getattr(package.LightningDataModule, self._name).__get__(module, owner)


if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule as DataModule
else:

    class DataModule(*(package.LightningDataModule for package in _PACKAGES)):
        prepare_data = _Inherited()
        on_before_batch_transfer = _Inherited()
        transfer_batch_to_device = _Inherited()
        on_after_batch_transfer = _Inherited()


__all__ = ["DataModule"]
