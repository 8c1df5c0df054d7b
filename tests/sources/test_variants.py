"""Manifests as people and programs really save them give the same dataset as a clean one."""

import codecs
import csv
import io
import json

import pytest

from gpuloader.sources import read
from tests.sources.files import columns, mel

HEADER = ("mel", "speaker", "seconds", "take", "text")
ROWS = [
    ("mels/a.npy", 3, 1.5, "007", "Well, well; ðə sˈiːkɹət"),  # noqa: RUF001
    ("mels/b.npy", 12, -0.25, "012", '"Stop," she said'),
    ("mels/c.npy", 0, 2.0, "100", "你好 مرحبا\u2028नमस्ते\x85!"),
]


def joined(rows, delimiter):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def written(rows, delimiter, **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


TABLES = {
    "pipes.txt": lambda rows: joined(rows, "|"),
    "pipes.csv": lambda rows: joined(rows, "|"),
    "spaced pipes.txt": lambda rows: joined(rows, "  | "),
    "quoted pipes.txt": lambda rows: written(rows, "|"),
    "tabs.tsv": lambda rows: joined(rows, "\t"),
    "quoted tabs.TSV": lambda rows: written(rows, "\t"),
    "commas.CSV": lambda rows: written(rows, ","),
    "commas.txt": lambda rows: written(rows, ","),
    "all quoted.csv": lambda rows: written(rows, ",", quoting=csv.QUOTE_ALL),
    "spaced quotes.csv": lambda rows: written(rows, "|", quoting=csv.QUOTE_ALL).replace("|", " , "),
    "semicolons.csv": lambda rows: written(rows, ";"),
    "decimal commas.csv": lambda rows: written(rows, ";").replace("1.5", "1,5").replace("0.2", "0,2").replace(".0", ""),
}
SAVED = {
    "clean": str,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "joined byte-order marks": lambda text: text.replace("\n", "\n\ufeff"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": lambda text: text[:-1],
    "end-of-file mark": lambda text: text + "\x1a",
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n  \n"),
    "stray spaces": lambda text: " " + text.replace("\n", "  \n "),
    "upper-case extensions": lambda text: text.replace(".npy", ".NPY"),
    "minus sign": lambda text: text.replace("-0", "-0" if text[0] == "{" else "\N{MINUS SIGN}0"),
}
LAYOUTS = {
    "title": [("Training set",), HEADER, *ROWS],
    "titles": [("Training set", "2024"), (), ("# by Ana, in May",), HEADER, *ROWS],
    "padded title": [("Training set", "", "", "", ""), ("",) * 5, HEADER, *ROWS],
    "padded notes": [("Exported", "Monday", "", "", ""), HEADER, *ROWS],
    "empty rows": [HEADER, ROWS[0], ("",) * 5, *ROWS[1:]],
    "margins": [("", *row, "") for row in (HEADER, *ROWS)],
    "commented header": [("# mel", *HEADER[1:]), *ROWS],
    "windows separators": [HEADER, *((row[0].replace("/", "\\"), *row[1:]) for row in ROWS)],
}


def assert_clean(source, corpus):
    found = columns(source)
    assert [corpus / path for path in found.pop("path")] == [corpus / row[0] for row in ROWS]
    expected = {name: list(cells) for name, *cells in zip(HEADER, *ROWS, strict=True)}
    expected["mel"] = [mel(n).tolist() for n in range(3)]
    assert repr(found) == repr(expected)  # So that 3 is not 3.0.


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", TABLES)
def test_tables(corpus, write, name, saved):
    assert_clean(read(write(SAVED[saved](TABLES[name]([HEADER, *ROWS])), name)), corpus)
    assert_clean(read(write(SAVED[saved](TABLES[name](ROWS)), name), names=HEADER), corpus)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TABLES)
def test_layouts(corpus, write, name, layout):
    assert_clean(read(write(TABLES[name](LAYOUTS[layout]), name)), corpus)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", ["list.jsonl", "list.JSON", "list.txt"])
def test_json_lines(corpus, write, name, saved):
    text = "".join(json.dumps(dict(zip(HEADER, row, strict=True)), ensure_ascii=False) + "\n" for row in ROWS)
    assert_clean(read(write(SAVED[saved](text), name)), corpus)


@pytest.mark.parametrize("delimiter", "|\t")
@pytest.mark.parametrize(
    "texts", [['"Opens here', "goes on", 'and closes"'], ['"Whole"', "plain", 'a 12" disc'], ['"Whole"', "x", "y"]]
)
def test_bare_quotes_are_text(write, delimiter, texts):
    source = read(write(joined(zip((row[0] for row in ROWS), texts, strict=True), delimiter)))
    assert columns(source)["column2"] == texts


@pytest.mark.parametrize("delimiter", ",;|\t")
def test_quoted_cells_keep_delimiters_line_breaks_and_spaces(write, delimiter):
    texts = [f" a{delimiter}b ", "two\n\nlines", "plain"]
    rows = [("mel", "text"), *zip((row[0] for row in ROWS), texts, strict=True)]
    assert columns(read(write(written(rows, delimiter))))["text"] == texts
