import pytest
import torch

from worker_runtime.models.native.transformer import Linear
from worker_runtime.models.plain.ops import Halved, PlainOps, pack

pytestmark = pytest.mark.skipif(
    torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="needs an x86 CPU"
)


@pytest.mark.parametrize("size", [0.0, 1e-9, 0.02, 1e7])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_packing_keeps_every_weight_and_halves_those_of_16_bits(stored, size):
    generator = torch.Generator().manual_seed(0)
    weight = (torch.randn(70, 90, generator=generator) * size).to(stored).float()
    packed = pack(weight)
    assert isinstance(packed, Halved) == (stored is torch.bfloat16 or not size)
    assert torch.equal(PlainOps().linear(torch.eye(90), Linear(packed, None)), weight.T)


def test_a_halved_product_has_the_precision_of_float32():
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(s, generator=generator) for s in [(5, 90), (70, 90), (70,)])
    weight = weight.half().float()
    weight[0, 0] = 1e-30  # too small to keep, and to matter
    packed = pack(weight)
    assert isinstance(packed, Halved)
    exact = (x.double() @ weight.double().T + bias).float()
    torch.testing.assert_close(PlainOps().linear(x, Linear(packed, bias)), exact, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("last", "fits"), [(-4096.0, True), (1 + 2**-20, False)])
def test_the_last_weight_of_a_large_matrix_counts_too(last, fits):
    weight = torch.ones(600, 500)
    weight[-1, -1] = last
    packed = pack(weight)
    assert isinstance(packed, Halved) == fits
    assert PlainOps().linear(torch.eye(500)[-1:], Linear(packed, None))[0, -1] == last


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_a_halved_product_takes_any_strides_and_an_empty_batch(rows):
    x, weight = torch.arange(9.0 * rows).view(9, rows).T, torch.arange(27.0).view(9, 3).T
    assert torch.equal(PlainOps().linear(x, Linear(pack(weight), None)), x @ weight.T)


@pytest.mark.parametrize("broken", [torch.inf, torch.nan])
def test_weights_that_are_no_numbers_are_not_hidden(broken):
    weight = torch.ones(4, 4)
    weight[0, 0] = broken
    assert not PlainOps().linear(torch.ones(1, 4), Linear(pack(weight), None)).isfinite().all()
