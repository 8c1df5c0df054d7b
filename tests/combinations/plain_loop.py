"""What a batch of a combination should hold, by the manual's rules, worked out one sample at a time."""

import torch

from tests.combinations.sources import STEP
from tests.support import oracle

SEQUENCES = ("mel", "gate", "audio", "ids")
MASKED = 99.0
"""The value that a transform's random masks hold."""


def leader(case, name):
    """Return the field whose side and rows this field takes: the one it is aligned with, or is as long as."""
    return case.fields[name].get("aligned_with", "mel" if name == "gate" else None) or name


def in_rows(case, name):
    return "row_length" in case.loader and leader(case, name) == "mel"


def additions(case, name):
    """Return what a sequence adds to a batch that has no `outputs`, as the endings of the names."""
    options = case.fields[name]
    kinds = ["lengths"] * options.get("lengths", not options.get("aligned_with")) + ["mask"] * options.get("mask", 0)
    if name == "mel" and in_rows(case, name):
        return [*kinds, "positions", "segments", "cu_seqlens", "max_length"]
    return kinds + ["cu_seqlens", "max_length"] * (options.get("layout") == "packed")


def outputs(case):
    """Return each name in a batch, with the name of what it holds."""
    names = ["number", *SEQUENCES, "text", *(f"{name}_{kind}" for name in SEQUENCES for kind in additions(case, name))]
    return case.outputs(names) if case.outputs else {name: name for name in names}


def lengths(case, name, entries):
    return [entry[name].shape[case.fields[name]["axis"]] for entry in entries]


def found_width(case, name, tensor):
    options = case.fields[name]
    return tensor.shape[1 + options["axis"] if options.get("batch_first", True) else 0]


def width(case, name, entries, found):
    """Return the padded length of a field. With `num_shapes` the loader chooses it, so it is read from `found`."""
    options = case.fields[name]
    if options.get("aligned_with"):
        return width(case, options["aligned_with"], entries, found) * options.get("rate", 1)
    if name in case.widths:
        return case.widths[name]
    crop = case.loader.get("crop", {})
    needed = crop.get(name, max(lengths(case, name, entries)))
    chosen = "num_shapes" in case.loader and name not in crop
    if name in case.resizes and ("num_shapes" in case.loader or name in crop):
        needed, chosen = max(lengths(case, name, entries)), True
    if chosen:
        needed = max(needed, found_width(case, name, found[name]))
    return options.get("pad_to", needed + -needed % options.get("pad_to_multiple", 1))


def laid_out(case, name, entries, found, tensors=None, value=None):
    """Return a field's tensor, and everything that the field can add to a batch."""
    options = case.fields[name]
    axis, sizes = options["axis"], lengths(case, name, entries)
    tensors = tensors or [entry[name].to(options.get("dtype", entry[name].dtype)) for entry in entries]
    value = options.get("pad_value", 0) if value is None else value
    made = {"lengths": torch.tensor(sizes)}
    if in_rows(case, name):
        leaders, rate = lengths(case, "mel", entries), options.get("rate", 1)
        length, count = case.loader["row_length"], len(found["mel"])
        return made | oracle.rows(tensors, axis, length, value, fewest=count, leaders=leaders, rate=rate)
    if options.get("layout") == "packed":
        bounds = torch.tensor([0, *sizes]).cumsum(0).int()
        return made | {"values": oracle.pack(tensors, axis), "cu_seqlens": bounds, "max_length": max(sizes)}
    padding = {
        "sizes": [width(case, name, entries, found)],
        "left": case.fields[leader(case, name)].get("pad_side") == "left",
    }
    if options.get("mask"):
        made["mask"] = oracle.pad([torch.ones(size, dtype=torch.bool) for size in sizes], **padding)
    return made | {
        "values": oracle.pad(tensors, (axis,), value, batch_first=options.get("batch_first", True), **padding)
    }


def cropped(case, samples, found):
    """Return the samples cut to the windows that `found` shows, and where those windows start."""
    entries, all_starts = [dict(sample) for sample in samples], {}
    for name, window in case.loader.get("crop", {}).items():
        axis = case.fields[name]["axis"]
        for entry, length in zip(entries, lengths(case, name, samples), strict=True):
            entry[name] = entry[name].narrow(axis, 0, min(window, length))
        marks = [torch.full_like(entry[name], at) for at, entry in enumerate(entries)]
        owners = laid_out(case, name, entries, found, marks, -1)["values"]
        assert owners.shape == found[name].shape, name
        values = [found[name].cpu()[owners == at] for at in range(len(entries))]
        all_starts[name] = starts = [int(each.min() / STEP[name]) if len(each) else 0 for each in values]
        for each, options in case.fields.items():
            if name in (each, options.get("aligned_with")) or (in_rows(case, name) and in_rows(case, each)):
                rate = options.get("rate", 1)
                for entry, sample, start in zip(entries, samples, starts, strict=True):
                    steps = sample[each].movedim(options["axis"], 0)[start * rate : (start + window) * rate]
                    entry[each] = steps.movedim(0, options["axis"])
        assert lengths(case, name, entries) == [min(window, each) for each in lengths(case, name, samples)], name
    for name, starts in all_starts.items():
        assert starts == all_starts.get(leader(case, name), starts), f"{name} has a window of its own"
    return entries, all_starts


def split(case, entries, found):
    """Return the entries cut to the pieces that `found` shows."""
    steps = found["mel"].cpu().movedim(1 + case.mel["axis"], 1).flatten(0, 1)
    steps, pieces = steps[(steps != case.mel.get("pad_value", 0)).any(1), 0].long().tolist(), []
    for entry, whole in zip(entries, lengths(case, "mel", entries), strict=True):
        start, piece = steps[0] if whole else 0, dict(entry)
        length = min(case.loader["row_length"], whole - start)
        for name, options in case.fields.items():
            if in_rows(case, name):
                rate = options.get("rate", 1)
                piece[name] = entry[name].narrow(options["axis"], start * rate, length * rate)
        del steps[:length]
        pieces.append(piece)
        assert start % case.loader["row_length"] == 0
    return pieces


def expected(case, entries, found):
    """Return everything that a batch of these samples can hold, by the names that it has without `outputs`."""
    numbers = torch.stack([entry["number"] for entry in entries])
    batch = {"number": numbers, "sample_index": numbers, "text": [entry["text"] for entry in entries]}
    for name in SEQUENCES:
        made = laid_out(case, name, entries, found)
        batch |= {name: made.pop("values")} | {f"{name}_{kind}": value for kind, value in made.items()}
    if "labels" in outputs(case):
        batch["labels"] = laid_out(case, "ids", entries, found, value=-100)["values"]
    if "frames" in entries[0]:
        frames = [entry["frames"] for entry in entries]
        batch["frames_lengths"] = torch.tensor([each.shape[1] for each in frames])
        batch["frames"] = oracle.pad(frames, (1,), sizes=[max(found["frames"].shape[2], *batch["frames_lengths"])])
        batch["frames_mask"] = torch.arange(batch["frames"].shape[2]) < batch["frames_lengths"][:, None]
    if "row_length" in case.loader and "drop_last" in case.loader:
        batch["mel_max_length"] = case.loader["row_length"]
    if "row_length" in case.loader and "mel_cu_seqlens" in found:
        bounds = batch["mel_cu_seqlens"]
        batch["mel_cu_seqlens"] = torch.cat([bounds, bounds[-1:].repeat(len(found["mel_cu_seqlens"]) - len(bounds))])
    return batch


def assert_batch(case, entries, found, batch):
    """Hold `batch` to these samples: bit for bit, or closely in the fields that a transform computes."""
    wanted, names = expected(case, entries, found), outputs(case) | {name: name for name in case.adds}
    assert set(batch) - set(case.unchecked) == {*names, *case.draws}
    for name, held in names.items():
        held = "labels" if name == "labels" else held
        if held not in case.changes:
            oracle.assert_same(batch[name], wanted[held], name)
            continue
        values = batch[name].cpu()
        if held in case.masks:
            real = laid_out(case, held, entries, found, [torch.ones_like(entry[held]) for entry in entries], 0)
            wanted[held] = wanted[held].masked_fill((values == MASKED) & (real["values"] > 0), MASKED)
        torch.testing.assert_close(values, wanted[held], atol=1e-4, rtol=1e-4, msg=lambda text, n=name: f"{n}: {text}")
