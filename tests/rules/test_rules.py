"""Each rule against its formula, worked out independently."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from tests.support.tensors import NORM, VALUE, build, feed, named, parameter

AUTOCLIP = {"type": "autoclip"}


def random_parameters():
    torch.manual_seed(0)
    return [parameter(torch.randn(shape)) for shape in [(30, 200), (7,), (2, 3, 4)]]


@pytest.mark.parametrize("order", [1, 2, 3.5, "inf"])
def test_norm_matches_torch(order):
    ours, theirs = random_parameters(), random_parameters()
    result = build(NORM, norm_type=order)(named(*ours))
    assert result.norm == approx(float(torch.nn.utils.clip_grad_norm_(theirs, 1, order)), rel=1e-5)
    assert (result.threshold, result.clipped, result.largest) == (1, True, "p0.weight")
    for a, b in zip(ours, theirs):
        assert torch.allclose(a.grad, b.grad, rtol=1e-5)


def test_value_matches_torch():
    ours, theirs = random_parameters(), random_parameters()
    assert build(VALUE)(ours).threshold == 1
    torch.nn.utils.clip_grad_value_(theirs, 1)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(ours, theirs))


@pytest.mark.parametrize(
    "norms, settings, threshold",
    [
        (range(1, 12), {}, 2),
        ([1, math.nan, 3], {}, 1.2),
        ([0, 0, 5], {}, 5),
        ([5, 0], {}, 5),
        ([100] * 900 + [1] * 50, {}, 100),
        ([100] * 900 + [1] * 50, {"history_size": 50}, 1),
        ([0.5, 1, 5], {"min_norm": 1}, 5),
        ([0.5], {"min_norm": 1}, None),
        ([1, 0, 3], {"warmup_steps": 2}, None),
        ([1, 2, 3], {"warmup_steps": 2, "history_size": 2}, 2.1),
    ],
)
def test_autoclip_histories(norms, settings, threshold):
    assert feed(build(AUTOCLIP, **settings), norms)[-1].threshold == approx(threshold)


@given(
    st.lists(st.floats(1e-30, 1e30) | st.sampled_from([1.0, 2.0]), min_size=1, max_size=40),
    st.floats(1, 100) | st.just(0),
    st.none() | st.integers(1, 9),
)
def test_autoclip_matches_numpy(norms, percentile, size):
    clipper = build(AUTOCLIP, percentile=percentile, history_size=size)
    for count, norm in enumerate(norms, 1):
        p = parameter([norm], torch.float64)
        expected = np.percentile(norms[:count][-(size or count) :], percentile)
        assert clipper([p]).threshold == approx(expected, rel=1e-9, abs=0)
        assert p.grad.item() == approx(min(norm, expected), rel=1e-9, abs=0)


@pytest.mark.parametrize("as_published", [False, True])
@pytest.mark.parametrize("cap", [None, 1.0, 3.0])
def test_zclip_matches_its_formula_and_ignores_zeros(cap, as_published):
    norms = np.random.RandomState(0).lognormal(0, 0.5, 200)
    norms[[10, 60, 61, 150]] *= 30
    clipper = build({"type": "zclip", "max_norm": cap, "as_published": as_published})
    mean, variance = norms[:25].mean(), norms[:25].var()
    for i, norm in enumerate(norms):
        limit = norm
        if i >= 25:
            z = (norm - mean) / (np.sqrt(variance) + 1e-6)
            limit = mean + 6.25 * np.sqrt(variance) / z if z > 2.5 else norm
            mean = 0.97 * mean + 0.03 * limit
            variance = 0.97 * variance + 0.03 * (limit - mean) ** 2
        p = parameter([norm], torch.float64)
        assert not feed(clipper, [0])[0].clipped
        assert clipper([p]).clipped == (min(limit, cap or math.inf) < norm)
        assert p.grad.item() == approx(min(limit, cap or math.inf), rel=1e-9)


@pytest.mark.parametrize("shape", [(), (5,), (6, 1), (6, 4), (6, 2, 3, 3), (600, 1000)])
@pytest.mark.parametrize("weight_scale", [0, 100])
def test_agc_matches_its_formula(shape, weight_scale):
    torch.manual_seed(0)
    p = parameter(torch.randn(shape))
    p.data = weight_scale * torch.randn(shape)
    units = shape[0] if len(shape) > 1 else 1
    gradient, weights = (t.detach().double().numpy().reshape(units, -1) for t in (p.grad, p))
    limits = 0.01 * np.maximum(np.linalg.norm(weights, axis=1), 1e-3)
    factors = np.minimum(1, limits / np.linalg.norm(gradient, axis=1))

    result = build({"type": "agc"})([p])

    assert (result.clipped, result.threshold) == ((factors < 1).any(), None)
    np.testing.assert_allclose(p.grad.reshape(units, -1), gradient * factors[:, None], rtol=1e-6)
