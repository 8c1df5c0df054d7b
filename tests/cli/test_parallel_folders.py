import json
from pathlib import Path

import numpy as np


def save(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


def fastspeech2():
    for n in range(5):
        arrays = {"mel": np.full((20 + n, 8), n, "f"), "pitch": np.full(3 + n, n, "d"), "duration": np.full(3 + n, n)}
        for name, array in arrays.items():
            save(f"made/LJ/{name}/amelia-{name}-{n}.npy", array)


def test_each_folder_is_a_field_and_the_code_loads_them(run):
    fastspeech2()
    save("made/LJ/mel/amelia-mel-3.npy", np.full((9, 8), np.nan, "f"))
    assert "side by side" in run("inspect", "made/LJ/")
    report = json.loads(run("inspect", "made", "--json"))
    assert report["samples"] == 5
    assert {each["problem"]: each["samples"][0]["file"] for each in report["suspects"]} == {
        "NaN or Inf": "made/LJ/mel/amelia-mel-3.npy",
        "float64": "made/LJ/pitch/amelia-pitch-0.npy",
    }
    exec(report["code"], made := {})
    assert [made["data"][4][name]["data"].unique().item() for name in ("mel", "pitch", "duration")] == [4] * 3


def test_a_file_with_no_match_is_named(run):
    fastspeech2()
    Path("made/LJ/pitch/amelia-pitch-2.npy").unlink()
    assert "in made/LJ/pitch, the match of made/LJ/mel/amelia-mel-2.npy" in run("inspect", "made", status=1)


def test_speakers_with_matching_names_are_still_samples(run):
    for n, speaker in enumerate(("p225", "p226")):
        for take in range(3):
            save(f"vctk/{speaker}/{speaker}_{take}.npy", np.ones((9 + n + take, 8), "fd"[n]))
    assert json.loads(run("inspect", "vctk", "--json"))["samples"] == 6
