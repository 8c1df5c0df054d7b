"""Telling in C whether a streamed batch's tensors can be read where they lie."""

import numpy as np
import pytest
import torch

from gpuloader._kernels import host

pytestmark = [
    pytest.mark.skipif(not host.BUILT, reason="needs the C extension"),
    pytest.mark.parametrize(
        "exchange", [getattr(torch.Tensor, "__dlpack_c_exchange_api__", None), None], ids=["dlpack", "attributes"]
    ),
]


def test_it_gives_each_address_and_offset(exchange):
    tensors = torch.ones(3, 4), torch.ones(9, 4)[2:7], torch.ones(4, 0).T, torch.ones(4, 1).T, torch.ones(6, 4)[::6]
    table = np.frombuffer(host.extension.scan(tensors, torch.Tensor, torch.float32, (-1, 4), exchange), np.int64)
    assert table[5:].tolist() == [0, 3, 8, 8, 9, 10]
    assert table[[0, 1, 3, 4]].tolist() == [each.data_ptr() for each in tensors if len(each)]


def test_scalars_count_one_each(exchange):
    tensors = tuple(torch.arange(2))
    table = np.frombuffer(host.extension.scan(tensors, torch.Tensor, torch.int64, (), exchange), np.int64)
    assert table.tolist() == [*(each.data_ptr() for each in tensors), 0, 1, 2]


OTHERS = {
    "shape": lambda x: torch.ones(3, 5),
    "rank": lambda x: x[0],
    "dtype": lambda x: x.double(),
    "transposed": lambda x: x.T.contiguous().T,
    "strided": lambda x: x[::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "negated": torch._neg_view,
    "grad": lambda x: x.requires_grad_(),
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "no memory": lambda x: torch._efficientzerotensor(3, 4),
    "subclass": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "numpy": lambda x: x.numpy(),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("other", OTHERS)
def test_any_other_tensor_is_left_to_python(other, exchange):
    tensors = torch.ones(2, 4), OTHERS[other](torch.ones(3, 4))
    assert host.extension.scan(tensors, torch.Tensor, torch.float32, (-1, 4), exchange) is None
