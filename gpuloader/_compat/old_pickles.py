"""Reading pickles from 0.1.0, which name its private modules. Tested by tests/saved/test_pickles.py.

Each old class is read into a bare record. A store's record then becomes the object that a dataset holds.
"""

import sys
import types
from typing import Any

from gpuloader._batch import Geometry, Traits, batch_class, migrated
from gpuloader._errors import DataError
from gpuloader._saved import pickling

ATTRIBUTES = ("_view", "_collate")
"""The attributes that a dataset from such a pickle has and never uses."""
_RECORDS = {
    "_collate.collate": "Collate",
    "_collate.padder": "Padder",
    "_collate.shaping": "Shaping",
    "_collate.view": "View",
    "_store.column": "Kind _unpickle",
    "_store.outputs": "Group Output",
    "_store.schema": "Schema",
    "_store.spec": "Spec Target",
    "_store.structure": "Node",
}


class _Record:
    """A stand-in for an old class. It keeps the arguments and attributes that a pickle gives it."""

    def __new__(cls, *arguments: Any) -> Any:
        record = super().__new__(cls)
        vars(record)["arguments"] = arguments
        return record

    def __call__(self, *arguments: Any) -> Any:
        raise DataError("a collate_fn pickled by gpuloader 0.1.0 cannot be used. Take collate from the dataset again.")


class _OldStore:
    def __setstate__(self, old: dict[str, Any]) -> None:
        columns = dict(old["objects"])
        for name, column in old["arrays"].items():
            raw, _, _, _, offsets, sizes, _ = column.arguments
            columns[name] = raw, offsets, sizes
        file = (old["_path"], old["_identity"]) if "_path" in old else None
        state = {**old, "version": 1, "samples": old["count"], "file": file, "columns": columns}
        _become(self, pickling.stored_from(state | pickling.plain_schema(old["schema"])))


def _become(record: Any, new: Any) -> None:
    """Turn `record` into `new` in place, since pickle has already handed the record out."""
    record.__dict__, record.__class__ = vars(new), type(new)


def _old_batch(base: Any, traits: Traits, values: Any) -> Any:
    return batch_class(base, traits._replace(geometries=migrated(traits.geometries)))(values)


def install() -> None:
    """Put the old names where pickle looks for them."""
    for module, names in _RECORDS.items():
        _names_in(module).update(dict.fromkeys(names.split(), _Record))
    _names_in("_store.store")["Store"] = _names_in("_saved.loading")["MappedStore"] = _OldStore
    _names_in("_batch").update(_restore=_old_batch, Layout=Geometry)


def _names_in(module: str) -> dict[str, Any]:
    name = f"gpuloader.{module}"
    return vars(sys.modules.setdefault(name, types.ModuleType(name)))
