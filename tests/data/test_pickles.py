"""Files that `torch.save` wrote before PyTorch 1.6, as the authors' checkpoints are."""

import os
from pathlib import Path

import pytest
import torch

from project.data.formats.pickles import read_tensors
from project.errors import UserError

DTYPES = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]


def save(content):
    torch.save(content, "old.pth", _use_new_zipfile_serialization=False)
    return Path("old.pth")


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_of_any_type_and_layout(dtype):
    values = torch.randint(0, 100, (4, 5, 6), generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
    tensors = [values, values[1:, ::2].mT, values[2, 3, 4], values.new_zeros(0, 3), values[0, 0].expand(2, 6)]
    torch.testing.assert_close(read_tensors(save(tensors)), tensors, rtol=0, atol=0)


def test_a_checkpoint_with_parameters_and_plain_values():
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    found = read_tensors(save({"model": net.state_dict(), "bias": (net[0].bias,), "epoch": 3, "name": "café"}))
    assert (found["epoch"], found["name"], list(found["model"])) == (3, "café", list(net.state_dict()))
    torch.testing.assert_close([found["model"], found["bias"]], [net.state_dict(), (net[0].bias,)], rtol=0, atol=0)


def test_a_file_that_is_cut_short_anywhere_is_refused():
    whole = save({"weight": torch.ones(3), "bias": torch.zeros(2)}).read_bytes()
    for length in range(len(whole)):
        Path("cut.pth").write_bytes(whole[:length])
        with pytest.raises(UserError, match="cut short"):
            read_tensors("cut.pth")


def test_code_and_tensors_that_reach_beyond_their_storage_are_refused():
    rebuild, (storage, offset, _, *rest) = torch.ones(3).__reduce_ex__(2)
    for content in (Call(os.mkdir, ("ran",)), Call(rebuild, (storage, offset, (100,), *rest))):
        with pytest.raises(UserError, match="plain values"):
            read_tensors(save(content))
    assert not Path("ran").exists()
