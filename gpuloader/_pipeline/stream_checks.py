"""What only a stream's batches can reveal: fields that belong together, but would be padded or cropped apart."""

from collections.abc import Mapping

import numpy as np

from gpuloader._schema import twins
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import Column


class TwinWatch:
    """Keeps the pairs of fields that every sample so far has shown to be in step. Usually none outlive a batch."""

    def __init__(self, schema: Schema, crop: Mapping[str, int]) -> None:
        self.crop = crop
        self._opposite = twins.opposite_pairs(schema.fields, schema.specs)
        self._cropped = twins.cropped_pairs(schema.fields, crop)

    def check(self, schema: Schema, arrays: Mapping[str, Column], *, is_widened: bool) -> None:
        """Refuse the first batch in which such a pair would go apart. `is_widened`: a loader may pad it further."""
        if self._opposite:
            lengths = {name: arrays[name].lengths() for pair in self._opposite for name in pair}
            self._opposite = [(a, b) for a, b in self._opposite if np.array_equal(lengths[a], lengths[b])]
            for name, left in self._opposite:
                spec = schema.specs[schema.specs[left].aligned_with or left]
                if np.ptp(lengths[name]) or is_widened or spec.pad_to or spec.pad_to_multiple > 1:
                    raise twins.opposite_sides_error(name, left, schema.fields)
        if self._cropped:
            lengths = {name: arrays[name].lengths() for pair in self._cropped for name in pair}
            self._cropped = twins.crops_in_one_ratio(self._cropped, self.crop, lengths.__getitem__)
            for fine, coarse in self._cropped:
                if lengths[coarse].max() > self.crop[coarse]:
                    if self.crop[fine] == self.crop[coarse] and not np.array_equal(lengths[fine], lengths[coarse]):
                        raise twins.near_twins_error(fine, coarse, lengths.__getitem__)
                    raise twins.separate_windows_error(fine, coarse, self.crop)
