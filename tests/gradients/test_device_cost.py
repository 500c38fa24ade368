"""What a step would cost on a GPU, counted on a pretend one."""

import math

import pytest
import torch
from pytest import approx

from benchmarks import cluster
from benchmarks.models import bert_base
from tests.support.pretend import counting_kernels, pretend_devices
from tests.support.tensors import NORM, VALUE, build, named, needs_torch_2, parameter, real_scaler

pytestmark = needs_torch_2


@pytest.fixture
def waits():
    with pretend_devices() as found:
        yield found


@pytest.mark.parametrize("device", ["cuda:0", "mps:0"])  # The second has no float64.
@pytest.mark.parametrize("case", ["ordinary", "half are zero", "all are zero", "overflow", "nan"])
@pytest.mark.parametrize(
    "block", [NORM, VALUE, {"type": "autoclip", "scope": "parameter"}, {"type": "agc"}], ids=str
)
def test_one_host_read_a_step(block, case, device, waits):
    parameters = [parameter(torch.full((3, 4), 4096.0, device=device)) for _ in range(20)]
    for p in {"half are zero": parameters[::2], "all are zero": parameters}.get(case, []):
        p.grad.zero_()
    for p in parameters if case in ("overflow", "nan") else []:
        p.grad[0, 0] = math.inf if case == "overflow" else math.nan
    scaler, optimizer = real_scaler(init_scale=1024.0), torch.optim.SGD(parameters, 1)
    loss, clipper = scaler.scale(torch.ones((), device=device)) / 1024, build(block)
    waits.clear()
    result = clipper(named(*parameters), optimizer, scaler, loss=loss)
    sends_factors = block["type"] == "agc" and not result.skipped  # Only CUDA queues that copy.
    assert waits == ["copy"] * (2 if sends_factors and device == "mps:0" else 1)
    assert result.skipped == (case in ("overflow", "nan")) and result.loss == 1
    if not result.skipped:
        assert result.norm == approx(
            {"ordinary": 1, "half are zero": 0.5**0.5}.get(case, 0) * 4 * 240**0.5
        )


@pytest.mark.parametrize("block", [NORM, {**NORM, "scope": "layer"}, {"type": "auto"}], ids=str)
def test_the_number_of_kernels_does_not_grow_with_the_model(block, waits):
    counts = []
    for size in (20, 200):
        parameters = [parameter(torch.ones(4, device="cuda")) for _ in range(size)]
        clipper, optimizer = build(block), torch.optim.SGD(parameters, 1)
        for _ in range(2):
            parameters[0].grad.fill_(9)
            waits.clear()
            with counting_kernels() as kernels:
                assert clipper(named(*parameters), optimizer).clipped
        counts.append((len(waits), sum(kernels.calls.values())))
    assert counts[0] == counts[1] and counts[0][0] == 1 and 0 < counts[0][1] < 20


@pytest.mark.parametrize("device", ["cpu", "mps:0"])
def test_agc_on_bert_takes_few_operations_and_no_float64(device, waits):
    torch.manual_seed(0)
    shapes = {name: [max(2, size // 64) for size in shape] for name, shape in bert_base().items()}
    pairs = [(name, parameter(torch.randn(shape, device=device))) for name, shape in shapes.items()]
    with counting_kernels() as kernels:
        assert build({"type": "agc"})(pairs).clipped
    assert sum(kernels.calls.values()) < 2000
    # NumPy's factors pass through once, on the CPU.
    assert kernels.widest_float64 <= sum(len(p) if p.dim() > 1 else 1 for _, p in pairs)
    assert pairs[0][1].grad.norm(dim=1).tolist() == approx([0.01 * 12**0.5] * 476, rel=1e-5)


@pytest.mark.slow
def test_a_whole_step_on_two_ranks():
    """Shards add a collective for the update. After a clamp, the norms are read again."""
    for (loop, rule), (reads, collectives, _) in cluster.measure().items():
        expected = {"auto": (1, 1), "value": (2, 2), "agc": (2, 2)}[rule]
        is_sharded = "FSDP" in loop or "ZeRO 3" in loop
        assert (reads, collectives - is_sharded) == expected, (loop, rule)
