import math
import warnings

import pytest
import torch
from pytest import approx

from tests.support.runs import column, config, train
from tests.support.tensors import EVERY_TYPE, NORM, VALUE, build, named, parameter, wide
from tests.support.trainers import total, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("block", EVERY_TYPE.values(), ids=EVERY_TYPE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_matches_float64_on_the_cpu(block, dtype):
    torch.manual_seed(0)
    gradients = [torch.randn(shape).to(dtype) for shape in [(3,), (300, 500), (0,), ()]]
    on_gpu = [parameter(g.cuda()) for g in gradients]
    on_cpu = [parameter(wide(g)) for g in gradients]
    result, expected = build(block)(named(*on_gpu)), build(block)(named(*on_cpu))
    assert (result.norm, result.clipped) == (approx(expected.norm, rel=1e-5), expected.clipped)
    for got, want in zip(on_gpu, on_cpu):
        assert torch.allclose(wide(got.grad).cpu(), want.grad, rtol=2e-2, atol=1e-6)


@pytest.mark.parametrize("value", [3e19, 3e-30])
def test_extreme_magnitudes_across_devices(value):
    parameters = [parameter(torch.full((3,), value).cuda()), parameter([value])]
    assert build(NORM)(parameters).norm == approx(2 * value, rel=1e-5, abs=0)


@pytest.mark.parametrize("block", [NORM, VALUE])
def test_one_host_transfer(block):
    parameters = [parameter(torch.randn(100).cuda()) for _ in range(50)]
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert build(block)(parameters).clipped
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_an_overflow_skips_and_backs_off():
    made = trainer([[3, 4], [math.inf, 0]], NORM, cuda_device=0, use_amp=True)
    assert total(made) == approx([0.6, 0.8])
    assert made._scaler.get_scale() == 32768


def test_amp_matches_fp32(tmp_path):
    settings = {"cuda_device": 0, "num_gradient_accumulation_steps": 4, "num_epochs": 1}
    full = train(tmp_path / "full", config({"type": "autoclip"}, **settings))
    half = train(tmp_path / "half", config({"type": "autoclip"}, use_amp=True, **settings))
    assert column(half, "norm") == approx(column(full, "norm"), rel=0.05)
