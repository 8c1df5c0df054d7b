"""JSON Lines as a `Table`. Values keep their JSON types."""

import collections
import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from gpuloader.sources import _limits
from gpuloader.sources._table import BadLine, Table, excerpt

_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OPENING = re.compile(r'\s*\{\s*(?:"|\Z)')  # Not any brace: phonemes are often written as {HH AH0}.
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
_BRACKET = re.compile(r"[\[\]{}]")
_ADVICE = "Write one JSON object on each line."


def recognises(lines: Sequence[str], suffix: str) -> bool:
    return suffix in _SUFFIXES or _OPENING.match(next(filter(str.strip, lines), "")) is not None


def parse(lines: Sequence[str]) -> Table:
    records = {number: _record(line, number) for number, line in enumerate(lines, 1) if line.strip()}
    first_line, first = next(iter(records.items()), (1, {}))
    for number, record in records.items():
        if odd := sorted(record.keys() ^ first.keys()):
            has = "lacks" if odd[0] in first else "has"
            problem = f"unlike line {first_line}, it {has} the key {excerpt(odd[0])}."
            raise BadLine(number, f"{problem} Give every line the same keys.")
        for key, value in record.items():
            if isinstance(value, int | float) != isinstance(first[key], int | float):
                problem = f"{key!r} is {excerpt(value)}, but on line {first_line} it is {excerpt(first[key])}."
                raise BadLine(number, f"{problem} Make it a number on every line, or on none.")
    return Table({key: [record[key] for record in records.values()] for key in first}, list(records))


def _record(line: str, number: int) -> dict[str, Any]:
    if _is_too_deep(line):
        raise BadLine(number, f"it is nested more than {_limits.NESTING} deep. Flatten it.")
    try:
        record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise BadLine(number, f"invalid JSON ({error.msg}: column {error.colno}). {_ADVICE}") from None
    except ValueError as error:
        raise BadLine(number, str(error)) from None
    if not isinstance(record, dict) or not record:
        raise BadLine(number, f"expected an object with keys, found {excerpt(record)}. {_ADVICE}")
    return record


def _is_too_deep(line: str) -> bool:
    """Checked on the text, because the decoder recurses."""
    if line.count("[") + line.count("{") <= _limits.NESTING:
        return False
    steps = (1 if bracket[0] in "[{" else -1 for bracket in _BRACKET.finditer(_STRING.sub("", line)))
    return any(depth > _limits.NESTING for depth in itertools.accumulate(steps))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {excerpt(key)} is given twice. Keep one.")
    return record


def _float(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"{excerpt(text)} is too large for float64. Write it as a string.")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float)
