"""What batches should hold, worked out one sample at a time with none of gpuloader's code."""

import itertools

import torch


def pad(tensors, axes=(0,), value=0, *, sizes=None, left=False, leads=None, batch_first=True):
    """`tensors` stacked and padded on `axes`, to `sizes` or else to the longest."""
    shape = list(tensors[0].shape)
    for number, axis in enumerate(axes):
        shape[axis] = sizes[number] if sizes else max(tensor.shape[axis] for tensor in tensors)
    out = torch.tensor(value, dtype=tensors[0].dtype, device="cpu").expand(len(tensors), *shape).clone()
    for row, tensor in enumerate(tensors):
        place = out[row]
        for axis in axes:
            length = tensor.shape[axis]
            start = leads[row] if leads else shape[axis] - length if left else 0
            place = place.narrow(axis, start, length)
        place.copy_(tensor)
    return out if batch_first else out.movedim(1 + axes[0] % len(shape), 0).contiguous()


def pack(tensors, axis):
    """`tensors` end to end on `axis`."""
    shape = list(tensors[0].shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    out, start = torch.empty(shape, dtype=tensors[0].dtype, device="cpu"), 0
    for tensor in tensors:
        out.narrow(axis, start, tensor.shape[axis]).copy_(tensor)
        start += tensor.shape[axis]
    return out


def rows(tensors, axis, length, value=0, *, fewest=0, leaders=None, rate=1):
    """`tensors` end to end in rows, and the outputs that tell them apart. `leaders` are lengths that they follow."""
    leaders = [tensor.shape[axis] for tensor in tensors] if leaders is None else leaders
    groups = []
    for at, steps in enumerate(leaders):
        if (
            not groups
            or sum(leaders[i] for i in groups[-1]) + steps > length
            or len(leaders) - at <= fewest - len(groups)
        ):
            groups.append([])
        groups[-1].append(at)
    values, mask, positions, segments, bounds = [], [], [], [], [0]
    for group in groups:
        sizes = [leaders[at] * rate for at in group]
        real = [torch.ones(tensors[at].shape[axis], dtype=torch.bool, device="cpu") for at in group]
        values.append(
            pack([pad([tensors[at]], (axis,), value, sizes=[n])[0] for at, n in zip(group, sizes, strict=True)], axis)
        )
        mask.append(pack([pad([each], sizes=[n])[0] for each, n in zip(real, sizes, strict=True)], 0))
        rest = length * rate - sum(sizes)
        positions.append([step for size in (*sizes, rest) for step in range(size)])
        segments.append([number for number, size in enumerate(sizes, 1) for _ in range(size)] + [0] * rest)
        for size in sizes + [rest] * (rest > 0):
            bounds.append(bounds[-1] + size)
    return {
        "values": pad(values, (axis,), value, sizes=[length * rate]),
        "mask": pad(mask, sizes=[length * rate]),
        "positions": torch.tensor(positions, dtype=torch.int64, device="cpu"),
        "segments": torch.tensor(segments, dtype=torch.int32, device="cpu"),
        "cu_seqlens": torch.tensor(bounds, dtype=torch.int32, device="cpu"),
        "max_length": max(end - start for start, end in itertools.pairwise(bounds)),
    }


def bits(tensor):
    flat = torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device="cpu")[1:]
    return flat.copy_(tensor.cpu().reshape(-1)).view(torch.uint8)


def assert_same(found, expected, name="value"):
    """Tensors must agree bit for bit. Containers are compared item by item, whatever their classes."""
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
        assert torch.equal(bits(found), bits(expected)), f"{name}: found {found}, expected {expected}"
    elif hasattr(expected, "items"):
        assert list(found) == list(expected), name
        for key, value in expected.items():
            assert_same(found[key], value, f"{name}.{key}")
    elif hasattr(expected, "__len__") and not isinstance(expected, str | bytes):
        assert len(found) == len(expected), name
        for position, (each, value) in enumerate(zip(found, expected, strict=True)):
            assert_same(each, value, f"{name}[{position}]")
    else:
        assert found == expected, name
