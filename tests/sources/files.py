"""Making array files, and comparing what is read from them."""

import io

import numpy as np
import torch


def mel(n):
    return np.arange((n + 2) * 3, dtype=np.float32).reshape(n + 2, 3) + n


def saved(save, *arguments, **options):
    """The bytes that one of numpy's savers writes."""
    save(buffer := io.BytesIO(), *arguments, **options)
    return buffer.getvalue()


def torch_saved(contents, **options):
    torch.save(contents, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def npy_header(shape, descr="<f4"):
    return saved(np.lib.format.write_array_header_1_0, {"descr": descr, "fortran_order": False, "shape": shape})


def columns(source):
    """Every field's values, arrays as lists."""
    samples = [source[n] for n in range(len(source))]
    return {
        name: [sample[name].tolist() if hasattr(sample[name], "tolist") else sample[name] for sample in samples]
        for name in samples[0]
    }
