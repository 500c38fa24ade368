import math

import pytest
import torch
from pytest import approx

from tests.support.runs import column, config, train
from tests.support.tensors import NORM
from tests.support.trainers import total, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_an_overflow_skips_and_backs_off():
    made = trainer([[3, 4], [math.inf, 0]], NORM, cuda_device=0, use_amp=True)
    assert total(made) == approx([0.6, 0.8])
    assert made._scaler.get_scale() == 32768


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_amp_matches_fp32(tmp_path, dtype):
    settings = {"cuda_device": 0, "num_gradient_accumulation_steps": 4, "num_epochs": 1}
    full = train(tmp_path / "full", config({"type": "autoclip"}, **settings))
    half = train(
        tmp_path / "half", config({"type": "autoclip"}, use_amp=True, amp_dtype=dtype, **settings)
    )
    assert column(half, "norm") == approx(column(full, "norm"), rel=0.05)
