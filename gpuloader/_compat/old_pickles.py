"""Pickles from 0.1.0, which name its private modules. Tested by tests/saved/test_pickles.py.

Each old class is read into a bare record, and the store's record is then turned into version 1 of the plain form.
"""

import sys
import types
from typing import Any

from gpuloader._batch import batch_class
from gpuloader._saved import pickling
from gpuloader._storage.store import Store

ATTRIBUTES = ("_view", "_collate")
"""What a dataset from such a pickle has and never uses."""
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
    """Keeps the arguments and attributes that a pickle gives it."""

    def __new__(cls, *arguments: Any) -> Any:
        record = super().__new__(cls)
        vars(record)["arguments"] = arguments
        return record


class _OldStore(Store):
    def __setstate__(self, old: dict[str, Any]) -> None:
        vars(self).update(old, file=(old["_path"], old["_identity"]) if "_path" in old else None)
        columns = dict(old["objects"])
        for name, column in old["arrays"].items():
            raw, _, _, _, offsets, sizes, _ = column.arguments
            columns[name] = raw, offsets, sizes
        self.__dict__ = vars(pickling.store_from({**pickling.head_of(self), "columns": columns}))
        self.__class__ = Store  # type: ignore[assignment]


def install() -> None:
    """Put the old names where pickle looks for them."""
    for module, names in _RECORDS.items():
        _names_in(module).update(dict.fromkeys(names.split(), _Record))
    _names_in("_store.store")["Store"] = _names_in("_saved.loading")["MappedStore"] = _OldStore
    _names_in("_batch")["_restore"] = lambda base, traits, values: batch_class(base, traits)(values)


def _names_in(module: str) -> dict[str, Any]:
    name = f"gpuloader.{module}"
    return vars(sys.modules.setdefault(name, types.ModuleType(name)))
