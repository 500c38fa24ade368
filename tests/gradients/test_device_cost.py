"""What a step would cost on a GPU, counted by running that path's kernels on the CPU."""

import math
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

from allennlp_clip.gradients.tensors import compat, views
from benchmarks import cluster
from benchmarks.models import bert_base
from tests.support.tensors import NORM, VALUE, build, named, needs_torch_2, parameter, real_scaler


class Kernels(TorchDispatchMode):
    def __init__(self):
        self.calls, self.widest_float64 = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[str(function)] += 1
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            self.widest_float64 = max(self.widest_float64, result.numel())
        return result


@contextmanager
def on_a_device(has_float64=True):
    """Yields the host's reads of tensors that hold results."""
    reads = []

    def counting(name, stock):
        return lambda tensor, *args: (reads.append(name), stock(tensor, *args))[1]

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(views, "is_host", lambda view: False))
        if not has_float64:
            stack.enter_context(mock.patch.object(compat, "sums_in_float64", lambda device: False))
        for name in cluster.READS:
            stack.enter_context(
                mock.patch.object(torch.Tensor, name, counting(name, getattr(torch.Tensor, name)))
            )
        yield reads


@contextmanager
def counting_kernels():
    if compat.TORCH >= (1, 13):
        kernels = Kernels()
        TorchDispatchMode.__init__(kernels)
        with kernels:
            yield kernels
    else:
        with Kernels.push() as kernels:
            yield kernels


@pytest.mark.parametrize("has_float64", [True, False])
@pytest.mark.parametrize("case", ["ordinary", "half are zero", "all are zero", "overflow", "nan"])
@pytest.mark.parametrize(
    "block", [NORM, VALUE, {"type": "autoclip", "scope": "parameter"}, {"type": "agc"}], ids=str
)
def test_one_host_read_a_step(block, case, has_float64):
    parameters = [parameter(torch.full((3, 4), 4096.0)) for _ in range(200)]
    for p in {"half are zero": parameters[::2], "all are zero": parameters}.get(case, []):
        p.grad.zero_()
    for p in parameters if case in ("overflow", "nan") else []:
        p.grad[0, 0] = math.inf if case == "overflow" else math.nan
    scaler, optimizer = real_scaler(init_scale=1024.0), torch.optim.SGD(parameters, 1)
    loss, clipper = scaler.scale(torch.tensor(1.0)) / 1024, build(block)
    with on_a_device(has_float64) as reads:
        result = clipper(named(*parameters), optimizer, scaler, loss=loss)
    assert reads == ["cpu"]
    assert result.skipped == (case in ("overflow", "nan")) and result.loss == 1
    if not result.skipped:
        assert result.norm == approx(
            {"ordinary": 1, "half are zero": 0.5**0.5}.get(case, 0) * 4 * 2400**0.5
        )


@pytest.mark.parametrize("block", [NORM, {**NORM, "scope": "layer"}, {"type": "auto"}], ids=str)
def test_the_number_of_kernels_does_not_grow_with_the_model(block):
    counts = []
    for size in (20, 200):
        parameters = [parameter(torch.ones(4)) for _ in range(size)]
        clipper, optimizer = build(block), torch.optim.SGD(parameters, 1)
        for _ in range(2):
            parameters[0].grad.fill_(9)
            with on_a_device() as reads, counting_kernels() as kernels:
                assert clipper(named(*parameters), optimizer).clipped
        counts.append((len(reads), sum(kernels.calls.values())))
    assert counts[0] == counts[1] and counts[0][0] == 1 and 0 < counts[0][1] < 20


@pytest.mark.parametrize("where", ["host", "device"])
def test_agc_on_bert_takes_few_operations_and_no_float64(where):
    torch.manual_seed(0)
    shapes = {name: [max(2, size // 64) for size in shape] for name, shape in bert_base().items()}
    pairs = [(name, parameter(torch.randn(shape))) for name, shape in shapes.items()]
    with on_a_device(
        has_float64=False
    ) if where == "device" else ExitStack(), counting_kernels() as kernels:
        assert build({"type": "agc"})(pairs).clipped
    assert sum(kernels.calls.values()) < 2000
    # NumPy's factors pass through once, on the CPU.
    assert kernels.widest_float64 <= sum(len(p) if p.dim() > 1 else 1 for _, p in pairs)
    assert pairs[0][1].grad.norm(dim=1).tolist() == approx([0.01 * 12**0.5] * 476, rel=1e-5)


@pytest.mark.slow
@needs_torch_2
def test_a_whole_step_on_two_ranks():
    """Shards add a collective for the update. After a clamp, the norms are read again."""
    for (loop, rule), (reads, collectives, _) in cluster.measure().items():
        expected = {"auto": (1, 1), "value": (2, 2), "agc": (2, 2)}[rule]
        is_sharded = "FSDP" in loop or "ZeRO 3" in loop
        assert (reads, collectives - is_sharded) == expected, (loop, rule)
