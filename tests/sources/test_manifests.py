"""What a manifest's columns become."""

import math
import unicodedata

import numpy as np
import pytest

from gpuloader import DataError, GPUDataset
from gpuloader.sources import read
from tests.sources.files import columns, mel, saved


@pytest.mark.parametrize(
    ("text", "names", "fields"),
    [
        ("mels/a.npy", None, ["path", "data"]),
        ("mels/a.npy|3|hi", None, ["path", "data", "column2", "column3"]),
        ("path|text\nmels/a.npy|hi", None, ["path", "data", "text"]),
        ("mel|f0\nmels/a.npy|mels/b.npy", None, ["path", "f0_path", "mel", "f0"]),
        ("path|mel\na.wav|mels/a.npy", None, ["mel_path", "path", "mel"]),
        (",mel\n0,mels/a.npy", None, ["path", "column1", "mel"]),
        ("file|words\nmels/a.npy|hi", ("mel", "text"), ["path", "mel", "text"]),
        ("Foo|Bar\nx|y", ("foo", "bar"), ["foo", "bar"]),
        ("x|y", ("foo", "bar"), ["foo", "bar"]),
        ("id|text\nx|y", None, ["id", "text"]),
        ("word|count\nx|3", None, ["word", "count"]),
        ("LJ001-0001|Printing, in the only sense.", None, ["column1", "column2"]),
        ("{HH AY1}|mels/a.npy", None, ["path", "column1", "data"]),
    ],
)
def test_the_names_of_the_fields(write, text, names, fields):
    (sample,) = read(write(text), names=names)
    assert list(sample) == fields


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "-4", "+1"], [0, -4, 1]),
        (["1", ".5", "1e-3"], [1.0, 0.5, 0.001]),
        (["1", "NaN", "-inf"], [1.0, math.nan, -math.inf]),
        (["1", "007"], None),
        (["1", "one"], None),
        (["1", "1_000"], None),
        (["1", "4 17 9"], None),
        (["1", str(2**63)], None),
        (["1", "9" * 5000], None),
        (["nan", "none", ""], None),
        (["see", "www.example.pt", "now"], None),
    ],
)
def test_only_a_column_of_plain_numbers_gives_numbers(write, cells, expected):
    source = read(write("".join(f"x.wav|{cell}\n" for cell in cells)))
    assert repr(columns(source)["column2"]) == repr(expected or cells)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.wav|Oh, yes\nb.wav|No, sir", ["Oh, yes", "No, sir"]),
        ("a.wav,h|i\nb.wav,n|o", ["h|i", "n|o"]),
        ("a.wav\th|i\nb.wav\tn|o", ["h|i", "n|o"]),
        ("1|Oh, yes\n2|No, sir", ["Oh, yes", "No, sir"]),
    ],
)
def test_delimiters_inside_the_text(write, text, expected):
    assert columns(read(write(text)))["column2"] == expected


def test_root_delimiter_and_encoding(corpus, write):
    path = write(f"b.npy^café\n{corpus / 'mels/a.npy'}^thé".encode("cp1252"))
    found = columns(read(path, root=corpus / "mels", delimiter="^", encoding="cp1252"))
    assert (found["data"], found["column2"]) == ([mel(1).tolist(), mel(0).tolist()], ["café", "thé"])


def test_file_names_as_macos_spells_them(corpus, write):
    np.save(corpus / unicodedata.normalize("NFD", "é.npy"), mel(4))
    assert read(write("é.npy"))[0]["data"].tolist() == mel(4).tolist()


def test_an_archive_gives_its_names_under_its_column(write):
    write(saved(np.savez, mel=mel(0), text="own"), "x.npz")
    assert list(read(write("x.npz|3"))[0]) == ["path", "mel", "text", "column2"]
    assert GPUDataset(read(write("feats|text\nx.npz|hi")))[0]["feats"]["text"] == "own"
    with pytest.raises(DataError, match=r"line 2: .*x\.npz: it holds 'text', and so does the manifest"):
        read(write("path|text\nx.npz|hi"))[0]


def test_json_values_keep_their_types_and_belong_to_the_caller(write):
    source = read(write('{"id": "12", "ids": [1, 2], "ok": true, "meta": {"a": null}}'))
    source[0]["ids"].append(3)
    assert source[0] == {"id": "12", "ids": [1, 2], "ok": True, "meta": {"a": None}}


def test_later_errors_name_the_file(corpus, write):
    np.save(corpus / "odd one.npy", mel(1).astype("f8"))
    with pytest.raises(DataError, match=r"'mel', sample 1 \(.*odd one\.npy\)"):
        GPUDataset(read(write("id|mel\nx|mels/a.npy\ny|odd one.npy")))


def test_a_manifest_of_several_blocks(write):
    texts = [f"{'語' * 331}{n}" for n in range(3000)]
    text = "".join(f"a.wav|{text}\r\n" for text in texts).encode()
    assert columns(read(write(text)))["column2"] == texts
    with pytest.raises(DataError, match="line 3001: byte 0xff"):
        read(write(text + b"a.wav|\xff"))


@pytest.mark.parametrize(
    "title",
    ["duration in sec.", "is_noisy?", "length of clip in seconds", "No.", "2nd_speaker", "wav_16000", "audio/path"],
)
def test_strong_signs_or_names_outweigh_an_odd_title(write, title):
    assert list(read(write(f"wav,{title},text\na.wav,1.5,hi\nb.wav,2,yo"))[0]) == ["wav", title, "text"]
    assert columns(read(write(f"{title},text\na.wav,hi")))[title] == ["a.wav"]
    assert columns(read(write(f"{title},word\n1,x"), names=[title, "word"])) == {title: [1], "word": ["x"]}


def test_a_padded_id_above_plain_numbers_is_not_a_header(write):
    source = read(write("099|One.\n100|Two.\n101|Three.\n"), names=("id", "text"))
    assert [sample["id"] for sample in source] == ["099", "100", "101"]
