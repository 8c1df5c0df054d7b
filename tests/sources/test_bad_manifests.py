"""A manifest that is wrong or ambiguous is refused with its name, the line and the cause."""

import pytest

from gpuloader import DataError
from gpuloader.sources import read

REFUSED = {
    "extra cell": ("a.wav|x\n\nb.wav|y|z\nc.wav|w", 3, "expected 2 cells .* as on line 1, but found 3"),
    "missing cell": ("path|text\r\na.wav|x\r\nb.wav\r\n", 3, "expected 2 cells .* but found 1"),
    "short first row": ("a.wav\nb.wav|y\nc.wav|z", 1, "but found 1"),
    "title with no header": ("Training set\na.wav|x\nb.wav|y", 1, "but found 1"),
    "row above the header": ("a.wav\npath|text\nb.wav|y", 1, "but found 1"),
    "line after a cell of two": ('path,text\na.wav,"x\ny"\nb.wav,y,z\nc.wav,z', 4, "but found 3"),
    "undecodable byte": (b"a.wav|x\rb.wav|caf\xe9\r", 2, "byte 0xe9 is not valid utf-8.*encoding="),
    "cut utf-16": ("a.wav|x\nb.wav|y".encode("utf-16")[:-1], 2, "not valid utf-16"),
    "stray zero": (b"a.wav|x\nb.wav|y\0z\n", 2, "zero byte. Remove it"),
    "binary": (b"RIFF\x24\0\0\0WAVE", 1, "not text"),
    "raw integers": (b"A\0\0\0B\0\0\0", 1, "not text"),
    "half a pair in utf-16": ("a.wav|x\nb.wav|\ud800y\n".encode("utf-16", "surrogatepass"), 2, "not valid utf-16"),
    "open quote": ('a.wav,x\nb.wav,"y\nc.wav,z', 2, "opens with a quote"),
    "text after a quote": ('a.wav,"x" y\nb.wav,z', 1, "opens with a quote"),
    "text after two quotes": ('a.wav,""x"\nb.wav,z', 1, "opens with a quote"),
    "swallowed row": ('a.wav,"x\nb.wav,y"\nc.wav,z', 1, "closes on line 2, but .* look like rows"),
    "swallowed rows with no files": (
        'id,text\nu1,"Stop\nu2,go\nu3,now"\nu4,x',
        2,
        "closes on line 4, but .* look like rows",
    ),
    "two delimiters": ("1,2;3\n4,5;6", 1, "',' or by ';'.*delimiter="),
    "header or data": ("cat|chat\ndog|chien", 1, "header or data.*names="),
    "word above numbers": (
        "p225_001|Please call Stella|unknown\np225_002|Ask her|23\np226_001|Six spoons|31",
        1,
        "header or data",
    ),
    "word above files": ("a|Please call Stella\nb.npy|x\nc.npy|y", 1, "header or data"),
    "odd title with one sign": ("No.,word\n1,x\n2,y", 1, "header or data"),
    "repeated header": ("id|text\na|x\nid|text\nb|y", 3, "repeats the header"),
    "repeated name": ("path|text|text\na.wav|x|y", 1, "two columns are named 'text'"),
    "misspelt first file": ("mels/a.np|x\nmels/b.npy|y\nmels/c.npy|z", 1, "'mels/a.np' does not end in"),
    "no file": ("mels/a.npy|x\n|y", 2, "'' does not end in"),
    "empty number": ("a.wav|1\nb.wav|", 2, "an empty cell: the value is missing"),
    "gap in the first row": ("utt1|NA\nutt2|1\nutt3|2", 1, "header or data"),
    "spreadsheet error": ("a.wav|1\nb.wav|#DIV/0!", 2, "the value is missing"),
    "thousands": ("a.wav|12\nb.wav|1,234.5", 2, "locale"),
    "decimals or thousands": ("a.wav;12\nb.wav;1,234", 2, "locale"),
    "points among decimal commas": ("a.wav;1,5;12\nb.wav;2,5;1.234", 2, "'1.234'.*locale"),
    "negative in brackets": ("a.wav|1\nb.wav|(2)", 2, "locale"),
    "inexact integer": (f"a.wav|0.5\nb.wav|{2**53 + 1}", 2, "cannot hold it exactly"),
    "overflow": ("a.wav|0.5\nb.wav|1e999", 2, "too large"),
    "long line": ("a.wav|x\nb.wav|" + "x" * 2**24, 2, "limit of 16,777,216 characters"),
    "cut json": ('{"a": 1}\n{"a": ', 2, "invalid JSON"),
    "json list": ('{"a": 1}\n[1]', 2, "expected an object"),
    "json key missing": ('{"a": 1, "b": 2}\n\n{"a": 1}', 3, "lacks the key 'b'"),
    "json key extra": ('{"a": 1}\n{"a": 1, "b": 2}', 1, "lacks the key 'b'"),
    "json key twice": ('{"a": 1, "a": 2}', 1, "'a' is given twice"),
    "json null number": ('{"a": 1}\n{"a": null}', 2, "'a' is None"),
    "json overflow": ('{"a": 1e999}', 1, "too large"),
    "json too deep": ('{"a": ' + "[" * 10**6, 1, "nested more than 32 deep"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(write, case):
    text, line, cause = REFUSED[case]
    with pytest.raises(DataError, match=rf"list\.txt, line {line}: .*{cause}"):
        read(write(text))


def test_the_nesting_limit_is_exact_and_ignores_brackets_in_text(write):
    def nested(depth):
        return write('{"text": "\\"' + "[" * 50 + '", "a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")

    assert read(nested(32))[0]["text"] == '"' + "[" * 50
    with pytest.raises(DataError, match="nested more than 32 deep"):
        read(nested(33))


@pytest.mark.parametrize("text", ["", "\n \n", "path|text\n"])
def test_no_rows(write, text):
    with pytest.raises(DataError, match=r"list\.txt: the manifest has no rows"):
        read(write(text))


def test_missing_files_are_reported_together(write):
    path = write("mels/a.npy\n" + "".join(f"gone/{n}.npy\n" for n in range(12)))
    with pytest.raises(
        DataError, match=r"(?s)12 files are missing:\n  line 2: .*line 11: .*9\.npy\n  and 2 more.*root="
    ):
        read(path)


def test_a_truncated_array_is_reported_with_its_line(corpus, write):
    write((corpus / "mels/b.npy").read_bytes()[:-4], "mels/b.npy")
    with pytest.raises(DataError, match=r"list\.txt, line 3: .*b\.npy: .*truncated"):
        read(write("mel\nmels/a.npy\nmels/b.npy"))[1]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("a.wav|x", {"names": ["path"]}, "line 1: names has 1 entries, but found 2"),
        ("a.wav|x", {"names": []}, "names must be a sequence of strings"),
        ("a.wav|x", {"names": "ab"}, "sequence of strings"),
        ("a.wav|x", {"names": ["a", "a"]}, "must all differ"),
        ("a|x\nmels/b.npy|y", {"names": ["mel", "text"]}, "line 1: .*header or data"),
        ("a.wav|x", {"delimiter": "||"}, "one character"),
        ("a.wav|x", {"encoding": "utf-9"}, "unknown encoding"),
        ("a.wav|x", {"encoding": "utf-16"}, "line 1: .*name its encoding"),
        ('{"a": 1}', {"names": ["b"]}, "does not apply to JSON Lines"),
    ],
)
def test_options_that_do_not_fit(write, text, options, cause):
    with pytest.raises(DataError, match=cause):
        read(write(text), **options)
