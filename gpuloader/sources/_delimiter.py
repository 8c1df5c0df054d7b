"""Working out what separates a manifest's cells, when its text may hold any of the candidates."""

import collections
import itertools
import re
from collections.abc import Sequence

from gpuloader.sources._cells import BARE_DELIMITERS, quoted_cell, split_plainly
from gpuloader.sources._filenames import is_file
from gpuloader.sources._table import BadLine

_CANDIDATES = "|\t,;"
_ANY_CANDIDATE = re.compile(f"[{_CANDIDATES}]")
_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}
_LINES_SAMPLED = 200


def detect(lines: Sequence[str], suffix: str) -> str:
    """The suffix is only a hint: LJSpeech's metadata.csv has pipes, and many spreadsheets write semicolons."""
    sample = list(itertools.islice(filter(str.strip, lines), _LINES_SAMPLED))
    scores = {each: score for each in _CANDIDATES if (score := _score(sample, each, suffix))}
    if not scores:
        return _BY_SUFFIX.get(suffix, "|")  # One column.
    best = [each for each, score in scores.items() if score == max(scores.values())]
    if suffix == ".tsv" and "\t" in best:
        return "\t"
    if len(best) > 1:
        raise BadLine(
            lines.index(sample[0]) + 1,
            f"the cells could be separated by {' or by '.join(map(repr, best))}. Say which with delimiter=.",
        )
    return best[0]


def _score(sample: list[str], delimiter: str, suffix: str) -> tuple[int, bool, int] | None:
    """In order of weight: rows with a file name set free, being a mark that prose lacks, and rows of one width."""
    is_bare = delimiter in BARE_DELIMITERS
    if not is_bare:
        text = quoted_cell(delimiter).sub(lambda cell: re.sub(f"[{_CANDIDATES}\n]", " ", cell[1]), "\n".join(sample))
        sample = text.split("\n")
    rows = [split_plainly(line, delimiter) for line in sample if delimiter in line.strip()]
    is_usual = 2 * len(rows) >= len(sample)
    if not rows or not (is_usual or is_bare or suffix == ".csv"):
        return None
    files = sum(any(is_file(cell.strip('"')) and not _ANY_CANDIDATE.search(cell) for cell in row) for row in rows)
    return files, is_bare and is_usual and suffix != ".csv", max(collections.Counter(map(len, rows)).values())
