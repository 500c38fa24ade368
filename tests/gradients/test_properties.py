"""Random mixes of dtype, layout, aliasing, magnitude and norm type, against float64 arithmetic."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from tests.support.pretend import placed, pretend_devices
from tests.support.tensors import NORM, VALUE, build, needs_torch_2, parameter, wide

pytestmark = pytest.mark.slow

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
LAYOUTS = ["dense", "transposed", "gaps", "expanded", "sparse", "alias", "repeat", "none"]
SHAPES = [(0, 2), (1, 1), (3, 4), (64, 128), (7, 1031), (1, 4099)]


@st.composite
def parameters(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    made = []
    for _ in range(draw(st.integers(1, 4))):
        dtype, layout, shape = (draw(st.sampled_from(x)) for x in (DTYPES, LAYOUTS, SHAPES))
        most = 3 if dtype == torch.float16 else 30
        source = torch.complex128 if dtype.is_complex else torch.float64
        values = torch.randn(shape, generator=generator, dtype=source)
        values = (values * 10.0 ** draw(st.integers(-most, most))).to(dtype)
        if layout == "repeat" and made:
            made.append(made[-1])
            continue
        if layout == "alias" and made and made[-1].grad is not None:
            values = made[-1].grad.detach()
        elif layout == "transposed":
            values = values.t()
        elif layout == "gaps":
            values = values[:, ::2]
        elif layout == "expanded":
            values = values[:1].expand(shape)
        elif layout == "sparse" and dtype in (torch.float32, torch.float64):
            rows = torch.randint(3, (1, shape[0]), generator=generator)
            values = torch.sparse_coo_tensor(rows, values, (3, shape[1]))
        made.append(parameter(values))
        if layout == "none":
            made[-1].grad = None
    return made


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_torch_2)], scope="module")
def device(request):
    return request.param


def clip_on(device, clipper, made):
    """Sparse gradients stay on the CPU. The others keep their layout and their aliases."""
    if device == "cpu":
        return clipper(made)
    for p in made:
        if p.grad is None or not p.grad.is_sparse:
            for tensor in filter(torch.is_tensor, (p, p.grad)):
                placed(tensor, torch.device(device))
    with pretend_devices():
        return clipper(made)


def snapshot(made):
    distinct = {id(p): p for p in made if p.grad is not None}.values()
    return [(p, wide(p.grad.coalesce() if p.grad.is_sparse else p.grad)) for p in distinct]


def exact_norm(before, order):
    sizes = torch.cat([torch.zeros(1).double(), *(g.abs().flatten() for _, g in before)])
    largest = float(sizes.max())
    if largest == 0 or order == math.inf:
        return largest
    return largest * float(((sizes / largest) ** order).sum()) ** (1 / order)


def assert_close(p, expected):
    info = torch.finfo(p.dtype)
    rtol = max(2 * info.eps, 1e-5)
    assert torch.allclose(wide(p.grad), expected, rtol=rtol, atol=info.tiny)


@settings(max_examples=250)
@given(parameters(), st.sampled_from([1, 1.5, 2, 2, 3, 40, math.inf]), st.integers(-25, 2))
def test_norm(device, made, order, exponent):
    before = snapshot(made)
    norm = exact_norm(before, order)
    limit = 0.7 * 10.0**exponent * (norm or 1)

    result = clip_on(device, build(NORM, max_norm=limit, norm_type=order), made)

    assert result.norm == approx(norm, rel=1e-5, abs=0)
    assert result.clipped == (norm > limit)
    for p, gradient in before:
        assert_close(p, gradient * (limit / norm if norm > limit else 1))


@settings(max_examples=150)
@given(parameters(), st.integers(-10, 100))
def test_value(device, made, exponent):
    before, limit = snapshot(made), 2.0**exponent

    result = clip_on(device, build(VALUE, clip_value=limit), made)

    changed = False
    for p, gradient in before:
        expected = gradient.clone()
        (torch.view_as_real(expected) if p.is_complex() else expected).clamp_(-limit, limit)
        assert torch.equal(wide(p.grad), expected)
        changed |= not torch.equal(expected, gradient)
    assert result.clipped == changed
    assert result.norm == approx(exact_norm(before, 2), rel=1e-5, abs=0)


@settings(max_examples=100)
@given(parameters(), st.sampled_from([1, 2, 3, "inf"]), st.sampled_from([math.inf, math.nan]))
def test_one_bad_element_always_skips(device, made, order, bad):
    gradient = torch.ones(7, 1031)
    gradient[3, 500] = bad
    assert clip_on(device, build(NORM, norm_type=order), [*made, parameter(gradient)]).skipped
    assert all(p.grad is None for p in made)
