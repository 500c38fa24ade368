"""What depends on the device. Where there is no GPU, it runs on pretend ones."""

import math
import statistics
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from allennlp_clip import Replicas, Shards, Stages, attach
from allennlp_clip.gradients.tensors.compat import TORCH
from tests.support.cuda import HAS_GPU, gpus, syncs
from tests.support.processes import on_ranks
from tests.support.tensors import (
    EVERY_TYPE,
    NORM,
    VALUE,
    build,
    named,
    parameter,
    real_scaler,
    wide,
)

pytestmark = pytest.mark.skipif(not HAS_GPU and TORCH < (2, 6), reason="needs a GPU")


@pytest.fixture(autouse=True)
def devices():
    with gpus():
        yield


def test_devices_do_not_mix_and_reads_are_counted():
    on_gpu = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        on_gpu.numpy()
    with syncs() as found:
        assert (on_gpu * 2).sum().item() == sum(on_gpu.tolist()) * 2
    assert len(found) == 2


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


@pytest.mark.parametrize(
    "block", [NORM, VALUE, {"type": "autoclip", "scope": "parameter", "percentile": 0}]
)
def test_one_host_transfer(block):
    parameters = [parameter(torch.randn(100).cuda()) for _ in range(50)]
    clipper = build(block)
    clipper([parameter(p.grad / 2) for p in parameters])
    with syncs() as found:
        assert clipper(parameters).clipped
    assert len(found) == 1


def waits_in_a_step(folder, device, process_group=None):
    """With the update measured, the guard on and the log written."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).to(device)
    optimizer, counts = torch.optim.AdamW(model.parameters()), []
    clipping = attach("auto", model, optimizer, log_dir=folder, process_group=process_group)
    for x in torch.randn(9, 32, 8).to(device):
        optimizer.zero_grad()
        with syncs() as found:
            loss = (model(x) - x).square().mean()
            clipping.observe(loss)
            loss.backward()
            optimizer.step()
        counts.append(len(found))
    clipping.close()
    return statistics.median(counts)


def test_one_sync_for_a_whole_step(tmp_path):
    assert waits_in_a_step(tmp_path, "cuda") == 1


def on_two_cards(rank, folder):
    """Pretend cards exchange through gloo, which is told to take their buffers as NCCL would."""
    device = torch.device("cuda", rank)
    with gpus(), ExitStack() as stack:
        if HAS_GPU:
            torch.cuda.set_device(device)
            group = dist.new_group(backend="nccl")
        else:
            group = dist.new_group()
            stack.enter_context(
                mock.patch.object(dist, "get_backend_config", lambda _: "cuda:nccl")
            )
            stack.enter_context(mock.patch.object(torch.cuda, "current_device", lambda: rank))
        for place in (device, "cpu"):  # The second is as under FSDP's offload.
            piece = parameter(torch.tensor([3.0 + rank]).to(place))
            assert build(NORM)([piece], process_group=Shards(group)).norm == approx(5)
            assert piece.grad.item() == approx((3 + rank) / 5)
        assert waits_in_a_step(folder, device, Replicas(group)) == 1
        assert waits_in_a_step(folder, device, Shards(group)) == 1
        assert waits_in_a_step(folder, device, Stages(group)) == 2  # One is for the stages' rates.


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two cards")
def test_two_ranks_under_nccl(tmp_path):
    on_ranks(on_two_cards, tmp_path, 2, tmp_path)


@pytest.mark.parametrize("last", [4.0, math.inf])
@pytest.mark.parametrize("fused", [False, True])
def test_a_real_scaler(last, fused):
    p = torch.nn.Parameter(torch.zeros(2, device="cuda"))
    optimizer = torch.optim.SGD([p], 1, **({"fused": True} if fused and TORCH >= (2, 3) else {}))
    scaler = torch.cuda.amp.GradScaler() if HAS_GPU else real_scaler()
    scaler.scale((p * torch.tensor([3, last], device="cuda")).sum()).backward()
    build(NORM)([p], optimizer, scaler)
    scaler.step(optimizer)
    scaler.update()
    assert [*p.tolist(), scaler.get_scale()] == approx(
        [-0.6, -0.8, 65536] if last == 4 else [0, 0, 32768]
    )


def trained_on_the_gpu(block, rate, spoil_at=None, steps=80):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.cuda().parameters(), rate)
    clipping = attach(block, model, optimizer)
    for step, x in enumerate(torch.randn(steps, 32, 8).cuda()):
        if step == spoil_at:
            model[0].weight.data[0, 0] = math.nan
        optimizer.zero_grad()
        loss = (model(x)[:, 0] - x[:, 0]).square().mean()
        clipping.observe(loss)
        loss.backward()
        optimizer.step()
    return clipping.last_result


def test_the_rate_is_held():
    result = trained_on_the_gpu("auto", 10.0)
    assert result.loss < 0.1 and result.update_ratio < 0.25 and result.learning_rate_factor < 0.01


def test_a_roll_back():
    block = {"type": "monitor", "on_divergence": "rollback"}
    assert trained_on_the_gpu(block, 0.01, spoil_at=60, steps=120).loss < 0.1
