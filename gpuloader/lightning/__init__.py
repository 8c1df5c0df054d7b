"""`GPUDataModule`, for `lightning` and `pytorch_lightning` alike."""

from collections.abc import Mapping
from typing import Any

from gpuloader._compat.data_module import DataModule
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._loader import DataLoader
from gpuloader._members import members
from gpuloader.lightning import _options, _splits
from gpuloader.lightning._options import SharedOption
from gpuloader.lightning._splits import Split

__all__ = ["GPUDataModule"]

_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class GPUDataModule(DataModule):
    """A Lightning data module that builds `GPUDataset`s and their loaders.

    A split is a source, a `GPUDataset` (or a `Subset` or `ConcatDataset` of them), the path of a saved dataset, or a
    function with no arguments that returns any of those. Each split is built once in a process, when it is first
    needed, and gets the training split's structure.

    Args:
        train: The split that `fit` trains on.
        val: The split that `fit` and `validate` validate on.
        test: The split for `test`.
        predict: The split for `predict`. It may lack fields that have no options, such as a class label.
        fields: Options by field name, as `GPUDataset` takes them. A field may also be a dict of `Field`'s arguments,
            as in a config file. For a split that is a `GPUDataset` already, its loader applies them.
        val_options: Options for the validation split alone. They override `fields` and `options`.
        test_options: Options for the test split alone. They override `fields` and `options`.
        predict_options: Options for the split to predict on alone. They override `fields` and `options`.
        options: Any other arguments of `GPUDataset` and `DataLoader`, for all splits. Only training takes `shuffle`,
            which defaults to true, `sampler`, `batch_sampler`, `generator`, `drop_last`, `crop`, and lengths given in
            `bucket_by`. Of `transform`, the other splits get the built-in transforms that are not random. If
            `transform` has a callable of yours, each other split needs a `transform` in its own options.

    Raises:
        TypeError: An option is unknown. The message gives the nearest match.
    """

    def __init__(
        self,
        train: Split | None = None,
        val: Split | None = None,
        test: Split | None = None,
        predict: Split | None = None,
        *,
        fields: Mapping[Any, dict[str, Any] | Field] | None = None,
        val_options: dict[str, Any] | None = None,
        test_options: dict[str, Any] | None = None,
        predict_options: dict[str, Any] | None = None,
        **options: SharedOption,
    ) -> None:
        super().__init__()
        given = {"train": train, "val": val, "test": test, "predict": predict}
        own = {"train": None, "val": val_options, "test": test_options, "predict": predict_options}
        self._splits = {name: split for name, split in given.items() if split is not None}
        self._options = _options.checked({"fields": fields, **options})
        self._own = {name: _options.checked(each or {}) for name, each in own.items()}
        for name in (name for name in self._splits if name != "train"):
            _options.check_transform(self._options, name, self._own[name])
        self._datasets: dict[str, _splits.Built] = {}
        if val is None and type(self).val_dataloader is GPUDataModule.val_dataloader:
            vars(self)["val_dataloader"] = None  # Lightning validates if it finds this hook.

    @property
    def batch_size(self) -> int | None:
        """The batch size of the loaders that are made from now on. Lightning's `Tuner` sets this attribute."""
        return self._options.get("batch_size", 1)  # type: ignore[no-any-return]

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        self._options["batch_size"] = size

    def setup(self, stage: str) -> None:
        """Build the splits that `stage` uses. They move to this rank's device at their first batch.

        Args:
            stage: What the trainer is about to do: `"fit"`, `"validate"`, `"test"` or `"predict"`.
        """
        for name in _SPLITS_OF_STAGE.get(stage, self._splits):
            if name in self._splits:
                self._dataset(name)

    def train_dataloader(self) -> DataLoader[Any]:
        """Return a new loader over the `train` split."""
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Any]:
        """Return a new loader over the `val` split."""
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        """Return a new loader over the `test` split."""
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        """Return a new loader over the `predict` split."""
        return self._loader("predict")

    def _loader(self, name: str) -> DataLoader[Any]:
        dataset, options = self._dataset(name)
        return DataLoader(dataset, **options, **_options.for_loader(self._options, name, self._own[name]))

    def _dataset(self, name: str) -> _splits.Built:
        if name not in self._splits:
            raise DataError(f"this GPUDataModule has no {name} split; give it one with GPUDataModule({name}=...)")
        if name not in self._datasets:
            first = next(iter(self._splits))
            like = None if name == first else self._dataset(first)
            shared, own = _options.for_dataset(self._options), _options.for_dataset(self._own[name])
            self._datasets[name] = _splits.build(name, self._splits[name], shared, own, like, on_cpu=self._is_on_cpu())
        return self._datasets[name]

    def _is_on_cpu(self) -> bool:
        """Tell whether sources are to stay on the CPU: the trainer runs there, and no split has a device already."""
        on_cpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cpu"
        return on_cpu and not any(map(members, self._splits.values()))
