"""Ranks that share weights decide alike, and ranks that do not are left alone."""

import math

import pytest
import torch
import torch.distributed as dist
from pytest import approx
from torch.nn.parallel import DistributedDataParallel

from allennlp_clip import ConfigurationError, attach
from allennlp_clip.gradients.ranks.exchange import buffer_device
from tests.callbacks.test_wrappers import Line, start, train
from tests.conformance.plan import our_warnings
from tests.gradients.test_sharded import fsdp1, new_model
from tests.support.logs import column
from tests.support.processes import assert_same_on_all_ranks, on_ranks
from tests.support.tensors import NORM, needs_torch_2


def observed_steps(model, optimizer, clipping, loss, count=3):
    for _ in range(count):
        optimizer.zero_grad()
        model().backward()
        clipping.observe(loss)
        optimizer.step()


def two_ranks(rank, folder):
    if rank == 0:  # A model that only one rank trains.
        model, optimizer = start()
        observed_steps(model, optimizer, attach(NORM, model, optimizer), 1.0)
        assert model.weight.tolist() == approx([-1.8, -2.4])

    model, optimizer = start()  # One on each rank.
    clipping = attach(NORM, model, optimizer, log_dir=folder)
    dist.barrier()
    train(model, optimizer, gradient=(3.0 if rank else math.nan, 4.0))
    assert model.weight.tolist() == approx([-0.6 * rank, -0.8 * rank])
    assert (column(folder, "skipped"), column(folder / "rank_1", "skipped")) == ([True], [False])

    model, optimizer = start()  # The module inside a DDP wrapper.
    optimizer.param_groups[0]["lr"], wrapped = 0.1, DistributedDataParallel(model)
    with our_warnings() as warnings:
        clipping = attach("auto", model, optimizer)
        observed_steps(wrapped, optimizer, clipping, [0.1, 2.0][rank])
    observed_steps(wrapped, optimizer, clipping, [math.nan, 2.0][rank])
    assert_same_on_all_ranks(model.weight.tolist())
    assert len(warnings) == 1 and "cannot tell" in warnings[0]

    for block in (NORM, "autoclip"):  # Uneven data.
        wrapped = DistributedDataParallel(Line())
        optimizer = torch.optim.SGD(wrapped.parameters(), 1)
        clipping = attach(block, wrapped, optimizer)
        try:
            with wrapped.join():
                observed_steps(wrapped, optimizer, clipping, 1.0, 3 + 2 * rank)
        except ConfigurationError as error:
            assert block == "autoclip" and "join()" in str(error)
        else:
            assert block is NORM and wrapped.module.weight.tolist() == approx([-3, -4])


@pytest.mark.slow
def test_ranks_that_may_or_may_not_share_weights(tmp_path):
    on_ranks(two_ranks, tmp_path, 2, tmp_path / "run")


def replicated_shards(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    hybrid = fsdp1(new_model(), "HYBRID_SHARD", device_mesh=mesh)
    parallel = parallelize_module(new_model()[:1], mesh["tensor"], {"0": ColwiseParallel()})
    for model in (hybrid, parallel):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        clipping = attach("auto", model, optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(1, 5)).sum().backward()
            clipping.observe([0.1, 2.0][rank // 2])
            optimizer.step()
            assert_same_on_all_ranks(clipping.last_result.threshold)


@pytest.mark.slow
@needs_torch_2
def test_shards_that_have_replicas(tmp_path):
    on_ranks(replicated_shards, tmp_path, 4)


@pytest.mark.parametrize(
    "backends, gradients, buffer",
    [
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:gloo", "cuda:1", "cpu"),
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("cuda:nccl", "cpu", "cuda:3"),
    ],
)
def test_the_buffer_is_where_a_backend_can_reduce_it(monkeypatch, backends, gradients, buffer):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert buffer_device(None, torch.device(gradients)) == torch.device(buffer)


def two_stages(rank):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def step(block, **where):
        module = torch.nn.Linear(3, 3, bias=rank == 0)
        optimizer = torch.optim.SGD(module.parameters(), 1)
        attach(block, module, optimizer, **where)
        stage = PipelineStage(module, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, torch.nn.functional.mse_loss)
        schedule.step(target=torch.ones(4, 3)) if rank else schedule.step(torch.ones(4, 3))
        optimizer.step()
        return module.weight.grad

    value = {"type": "value", "clip_value": 0.01}
    for block, where in [(NORM, {}), ("auto", {}), (value, {"process_group": dist.group.WORLD})]:
        with pytest.raises(ConfigurationError, match=f"stage {rank} of 2 .*pipelining"):
            step(block, **where)
    assert step(value).abs().max() == approx(0.01)


@pytest.mark.slow
def test_a_norm_over_one_stage_of_a_pipeline_is_refused(tmp_path):
    pytest.importorskip("torch.distributed.pipelining")
    on_ranks(two_stages, tmp_path)
