"""Kinds of gradient that torch's own functions get wrong."""

import logging
import math

import pytest
import torch
from pytest import approx

from tests.support.tensors import EVERY_TYPE, NORM, VALUE, build, named, parameter, wide

every_type = pytest.mark.parametrize("block", EVERY_TYPE.values(), ids=EVERY_TYPE)


def shared_storage():
    a, b = parameter([0.0, 0]), parameter([0.0, 0])
    a.grad = b.grad = None
    ((a.view(1, 2) + b.view(1, 2)) * torch.tensor([3.0, 4])).sum().backward()
    assert a.grad.data_ptr() == b.grad.data_ptr()
    return [a, b]


def overlapping():
    whole = torch.arange(1.0, 9)
    return [parameter(whole[:6]), parameter(whole[1:2]), parameter(whole[4:])]


def uncoalesced():
    return [parameter(torch.sparse_coo_tensor([[0, 0]], [3.0, 4], (1,)))]


def sparse_rows():
    values = torch.tensor([[3.0, 1], [4, -9], [2, 2]])
    return [parameter(torch.sparse_coo_tensor([[2, 0, 2]], values, (4, 2)))]


def sparse_elements():
    return [parameter(torch.sparse_coo_tensor([[0, 0, 2], [0, 1, 1]], [3.0, 4, 5], (3, 2)))]


def sparse_sharing_dense():
    values = torch.tensor([3.0, 4])
    sparse = torch.sparse_coo_tensor([[0, 1]], values, (2,))._coalesced_(True)
    return [parameter(sparse), parameter(values)]


def channels_last():
    return [parameter(torch.arange(24.0).view(2, 3, 2, 2).to(memory_format=torch.channels_last))]


AWKWARD = {
    "empty": lambda: [parameter([]), parameter(torch.zeros(0, 3)), parameter([3.0, 4])],
    "scalar": lambda: [parameter(3.0), parameter([4.0])],
    "twice": lambda: [parameter([3.0, 4])] * 2,
    "shared": shared_storage,
    "overlapping": overlapping,
    "stride 0": lambda: [parameter(torch.tensor([2.0]).expand(4))],
    "gaps": lambda: [parameter(torch.arange(12.0).view(3, 4)[:, ::2])],
    "channels last": channels_last,
    "huge": lambda: [parameter([3e19, 4e19]), parameter(torch.full((5000,), 1e30))],
    "half": lambda: [parameter([60000, 60000], torch.float16)],
    "bfloat16": lambda: [parameter(torch.ones(5120, dtype=torch.bfloat16))],
    "mixed": lambda: [parameter([3], torch.float16), parameter([4.0])],
    "complex": lambda: [parameter([3 + 4j], torch.complex64)],
    "conjugate": lambda: [parameter(torch.tensor([3 + 4j, 1j]).conj())],
    "negated": lambda: [parameter(torch.tensor([3 + 4j]).conj().imag)],
    "uncoalesced": uncoalesced,
    "sparse rows": sparse_rows,
    "sparse elements": sparse_elements,
    "sparse sharing dense": sparse_sharing_dense,
    "sparse and empty": lambda: [parameter(torch.zeros(3, 2).to_sparse()), parameter([3.0, 4])],
}


@every_type
@pytest.mark.parametrize("kind", AWKWARD)
def test_every_rule_treats_an_awkward_gradient_as_its_dense_float64_copy(kind, block):
    awkward = AWKWARD[kind]()
    distinct = list({id(p): p for p in awkward}.values())
    copies = [parameter(wide(p.grad).contiguous()) for p in distinct]
    kinds = [(p.grad.dtype, p.grad.layout) for p in distinct]
    norm = math.sqrt(sum(float(p.grad.abs().square().sum()) for p in copies))
    clipper, reference = build(block), build(block)
    for earlier in (clipper, reference):  # Gives the adaptive rules a reason to clip.
        earlier(named(parameter([0.5])))

    result, expected = clipper(named(*awkward)), reference(named(*copies))

    assert result.norm == approx(norm, rel=1e-6)
    assert not result.skipped
    assert result.clipped == expected.clipped
    assert [(p.grad.dtype, p.grad.layout) for p in distinct] == kinds
    for got, want in zip(distinct, copies):
        tolerance = max(4 * torch.finfo(got.dtype).eps, 1e-6)
        assert torch.allclose(wide(got.grad), want.grad, rtol=tolerance, atol=1e-30)


@pytest.mark.parametrize(
    "kind, settings, norm, expected",
    [
        ("empty", {"norm_type": "inf"}, 4, [0.75, 1]),
        ("twice", {}, 5, [0.6, 0.8]),
        ("shared", {}, 7.0711, [0.4243, 0.5657]),
        ("stride 0", {}, 4, [0.5] * 4),
        ("half", {}, 84853, [0.707, 0.707]),
        ("bfloat16", {"norm_type": 1, "max_norm": 2560}, 5120, [0.5] * 5120),
        ("mixed", {}, 5, [0.8]),
        ("complex", {}, 5, [0.6 + 0.8j]),
        ("complex", {"norm_type": 1}, 5, [0.6 + 0.8j]),
        ("complex", {"norm_type": "inf"}, 5, [0.6 + 0.8j]),
        ("uncoalesced", {}, 7, [1]),
    ],
)
def test_known_values(kind, settings, norm, expected):
    parameters = AWKWARD[kind]()
    assert build(NORM, **settings)(parameters).norm == approx(norm, rel=1e-4)
    assert wide(parameters[-1].grad).tolist() == approx(expected, rel=1e-3)


def test_value_clamps_the_sum_of_sparse_duplicates():
    (p,) = uncoalesced()
    assert build(VALUE, clip_value=5)([p]).norm == 7
    assert p.grad.is_sparse and p.grad.to_dense().tolist() == [5]


def test_value_looks_at_the_parts_of_a_complex_number():
    p = parameter([3 - 4j], torch.complex64)
    assert not build(VALUE, clip_value=4.5)([p]).clipped
    assert build(VALUE, clip_value=2)([p]).clipped
    assert p.grad.tolist() == [2 - 2j]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_value_at_its_limit_is_not_a_clip(dtype):
    assert not build(VALUE, clip_value=0.1)([parameter([0.1, -0.1], dtype)]).clipped


def test_value_beyond_the_range_of_half_precision():
    p = parameter([60000] * 4, torch.float16)
    assert not build(VALUE, clip_value=1e5)([p]).clipped
    assert p.grad.tolist() == [60000] * 4


def test_value_finds_a_lone_peak_in_the_last_tensor():
    parameters = [parameter(torch.full((9000,), 0.5)) for _ in range(9)]
    parameters[-1].grad[-1] = -3
    assert build(VALUE)(parameters).clipped
    assert parameters[-1].grad[-1] == -1


def test_tiny_gradients_under_the_limit_are_unchanged():
    p = parameter([3e-8, 4e-8])
    assert not build(NORM, max_norm=1e-7)([p]).clipped
    assert torch.equal(p.grad, torch.tensor([3e-8, 4e-8]))


@pytest.mark.parametrize("size", [2, 5000])
@pytest.mark.parametrize("value, limit", [(3e19, 1), (3e38, 1e-30), (1e-30, 1e-33)])
def test_extreme_magnitudes(size, value, limit):
    p = parameter(torch.full((size,), value))
    assert build(NORM, max_norm=limit)([p]).norm == approx(value * size**0.5, rel=1e-6, abs=0)
    assert p.grad[0].item() == approx(limit / size**0.5, rel=1e-6, abs=0)


def test_the_largest_gradients_of_float64():
    p = parameter([3e300, 4e300], torch.float64)
    build(NORM, max_norm=1e-3)([p])
    assert p.grad.tolist() == approx([6e-4, 8e-4], rel=1e-9, abs=0)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_long_sum_does_not_drift(order):
    result = build(NORM, norm_type=order)([parameter(torch.full((10**7,), 0.1))])
    assert result.norm == approx(0.1 * 1e7 ** (1 / order), rel=5e-5)


@pytest.mark.parametrize("shapes", [[(4,)], [(2, 3)], [(4,), (2, 3), ()]])
def test_many_small_tensors(shapes):
    torch.manual_seed(0)
    parameters = [parameter(torch.randn(shape)) for shape in shapes * 50]
    norms = [float(wide(p.grad).norm()) for p in parameters]
    for _ in range(2):  # The second call reuses the first one's plan.
        parts = build(NORM, max_norm=99, scope="parameter")(parameters).parts
        assert [part.norm for part in parts.values()] == approx(norms, rel=1e-12)


@pytest.mark.parametrize("stride", [3, 4])
def test_many_views_of_one_buffer_are_each_scaled_once(stride):
    bucket = torch.ones(1600)
    parameters = [parameter(bucket[i * stride :][:4]) for i in range(400)]
    assert build(NORM, max_norm=20)(parameters).norm == 40
    assert all(p.grad.tolist() == [0.5] * 4 for p in parameters)


@every_type
def test_no_gradients(block):
    p = parameter([1.0])
    p.grad = None
    clipper = build(block)
    result = clipper(named(p))
    assert (result.norm, result.clipped, result.skipped, result.largest) == (0, False, False, None)
    after = [each(named(parameter([3.0]))) for each in (clipper, build(block))]
    assert after[0] == after[1] or block["type"] == "schedule"


@every_type
def test_a_spent_generator_is_an_error(block):
    pairs = iter(named(parameter([1.0])))
    clipper = build(block)
    clipper(pairs)
    with pytest.raises(ValueError, match="generator"):
        clipper(pairs)


@every_type
@pytest.mark.parametrize("size", [2, 5000])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_nonfinite_gradient_is_skipped_and_named(block, bad, size, caplog):
    parameters = [parameter([2.0]), parameter(torch.ones(size))]
    parameters[1].grad[-1] = bad
    with caplog.at_level(logging.WARNING):
        result = build(block)(named(*parameters))
    assert (result.skipped, result.clipped, result.largest) == (True, False, "p1.weight")
    assert [p.grad for p in parameters] == [None, None]
    assert "Step 1" in caplog.text and "p1.weight" in caplog.text


@every_type
def test_gradients_that_the_optimizer_does_not_own_are_left_alone(block):
    owned, foreign = parameter([0.3, 0.4]), parameter([12.0])
    result = build(block)(named(owned, foreign), optimizer=torch.optim.SGD([owned], lr=1))
    assert result.norm == approx(0.5)
    assert foreign.grad.tolist() == [12]


def test_a_foreign_gradient_is_safe_even_in_shared_storage():
    owned, foreign = shared_storage()
    build(NORM)([owned, foreign], optimizer=torch.optim.SGD([owned], lr=1))
    assert owned.grad.tolist() == approx([0.6, 0.8])
    assert foreign.grad.tolist() == [3, 4]


def test_the_wrong_optimizer_is_an_error():
    with pytest.raises(ValueError, match="owns none"):
        build(NORM)([parameter([3.0])], optimizer=torch.optim.SGD([parameter([1.0])], lr=1))


def test_disjoint_views_of_one_buffer_are_clipped_in_place():
    bucket = torch.tensor([3.0, 4])
    build(NORM)([parameter(bucket[:1]), parameter(bucket[1:])])
    assert bucket.tolist() == approx([0.6, 0.8])


@every_type
def test_nothing_is_written_when_nothing_is_clipped(block):
    p = parameter(torch.full((5000,), 1e-4))
    gradient, version = p.grad, p.grad._version
    assert not build(block)(named(p)).clipped
    assert p.grad is gradient and gradient._version == version


def test_what_may_be_passed_as_parameters():
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.grad = torch.tensor([[0.3, 0.4]])
    for given in (layer, layer.weight, layer.parameters(), dict(layer.named_parameters())):
        assert build(NORM)(given).norm == approx(0.5)
    with pytest.raises(TypeError, match="named_parameters"):
        build(NORM)([{"params": [layer.weight]}])


@pytest.mark.parametrize("value", [0.0, 1e-30])
def test_a_faint_part_beside_an_ordinary_one_has_its_exact_norm(value):
    parameters = [parameter(torch.full((10000,), value)), parameter([3.0, 4])]
    chain = {"type": "chain", "clippers": [NORM, {**NORM, "scope": "parameter"}]}
    part = build(chain)(named(*parameters)).parts["clippers[1]/p0.weight"]
    assert part.norm == approx(100 * value / 5, rel=1e-6, abs=0)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_long_bfloat16_gradient(scale):
    torch.manual_seed(0)
    p = parameter((torch.randn(1 << 20) * scale).bfloat16())
    before = wide(p.grad)
    result = build(NORM, max_norm=0.3 * scale)([p])
    assert result.norm == approx(float(before.norm()), rel=2**-11, abs=0)
    assert torch.allclose(
        wide(p.grad), before * (0.3 * scale / result.norm), rtol=2**-8 * 1.001, atol=1e-38
    )
