"""Sharded gradients on two real processes, against the same model in one."""

import copy
import datetime
import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from allennlp.common.checks import ConfigurationError
from allennlp.nn.parallel import DdpWrappedModel
from pytest import approx

from tests.support.runs import needs_torch_2
from tests.support.tensors import EVERY_TYPE, NORM, VALUE, build, named, parameter, real_scaler
from tests.support.trainers import total, trainer

BLOCKS = [
    {"type": "norm", "max_norm": 0.05},
    {"type": "norm", "max_norm": 0.01, "norm_type": "inf"},
    {"type": "norm", "max_norm": 0.2, "norm_type": 1},
    {"type": "value", "clip_value": 0.01},
    {"type": "autoclip"},
]
BY_NAME = [
    {"type": "autoclip", "scope": "layer"},
    {"type": "groups", "groups": [[[r"^0\.weight"], BLOCKS[0]]], "default": BLOCKS[3]},
]


def _worker(rank, function, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    function(rank)
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(function, tmp_path):
    torch.multiprocessing.spawn(_worker, (function, tmp_path / "store"), nprocs=2)


@contextmanager
def one_all_reduce():
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        yield
    assert spy.call_count == 1


def declared_shards(rank):
    world = {"process_group": dist.group.WORLD}
    p = parameter([3.0 + rank])
    with one_all_reduce():
        assert build(NORM)([p], **world).norm == approx(5)
    assert p.grad.item() == approx([0.6, 0.8][rank])

    p = parameter([[0.5], [4.0]][rank])
    with one_all_reduce():
        assert build(VALUE)([p], **world).clipped
    assert p.grad.item() == [0.5, 1][rank]

    for name in ("norm", "value", "autoclip", "zclip", "monitor", "chain"):
        for absent in ("empty", "none"):
            p = parameter([3e30, 4e30] if rank else [])
            p.grad = None if absent == "none" and not rank else p.grad
            result = build(EVERY_TYPE[name])(named(p), **world)
            assert (result.norm, result.largest) == (approx(5e30), "p0.weight")
            assert result.clipped == (name not in ("autoclip", "monitor"))

    for other in ([1.0], None):  # An overflow on rank 1 alone.
        p, scaler = parameter([math.inf] if rank else [1.0]), real_scaler(init_scale=8.0)
        p.grad = p.grad if rank or other else None
        optimizer = torch.optim.SGD([p], lr=1)
        scaler.scale(torch.tensor(0.0))
        assert build(NORM)([p], optimizer, scaler, **world).skipped
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), p.item()) == (4, 1)

    refused = [(EVERY_TYPE["agc"], "agc"), (EVERY_TYPE["groups"], "groups")]
    for block, word in [*refused, ({**NORM, "scope": "parameter"}, "scope 'parameter'")]:
        with pytest.raises(ConfigurationError, match=word):
            build(block)(named(parameter([1.0])), **world)


class HandSharded(DdpWrappedModel):
    is_sharded = True

    @staticmethod
    def consolidate_sharded_state(sharded_state_files):
        return torch.load(sharded_state_files[0])

    def clip_grad_norm_(self, max_norm):
        raise AssertionError("The trainer must not need the engine's own clipping.")


def sharded_wrapper(rank):
    def made(block, **more):
        return trainer(
            [[3 + rank, 0], [math.inf if rank else 1, 0]],
            block,
            scaler=real_scaler(),
            wrap=lambda model: HandSharded(model, rank, 2),
            distributed=True,
            local_rank=rank,
            world_size=2,
            **more,
        )

    for built, limit in [(made(NORM), 1), (made(NORM, grad_norm=0.5), 0.5)]:
        assert total(built) == approx([limit * [0.6, 0.8][rank], 0])
        assert built._scaler.get_scale() == 32768
    with pytest.raises(ConfigurationError, match="flattened shards of HandSharded"):
        made({**NORM, "scope": "layer"})


@pytest.mark.parametrize("cases", [declared_shards, sharded_wrapper])
def test_shards_that_do_not_describe_themselves(cases, tmp_path):
    on_two_ranks(cases, tmp_path)


def fsdp1(model, strategy="FULL_SHARD", **settings):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    return FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        sharding_strategy=ShardingStrategy[strategy],
        **settings,
    )


def fsdp2(model, shape=(2,), **settings):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    return fully_shard(model, mesh=mesh, **settings)


def new_model():
    torch.manual_seed(0)
    # The last layer has one row, so one rank's DTensor shard of it is empty.
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))


def compare(rank, wrap, block, scaled=False):
    whole = new_model()
    sharded = wrap(copy.deepcopy(whole))
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (whole, sharded)]
    reference, clipper = build(block), build(block)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=scaled)
    for step in range(4):
        data = torch.randn(2, 3, 5) * (1 + step)
        (whole(data) - 1).square().mean().backward()
        scaler.scale((sharded(data[rank]) - 1).square().mean()).backward()
        poisoned = step == 2
        if poisoned:
            whole.zero_grad()
            if rank == 1:
                gradient = next(p.grad for p in sharded.parameters() if p.grad is not None)
                getattr(gradient, "_local_tensor", gradient).fill_(math.nan)
        expected = reference(whole.named_parameters())
        with one_all_reduce():
            result = clipper(sharded.named_parameters(), optimizers[1], scaler)
        assert result.skipped == poisoned
        if not poisoned:
            assert result.norm == approx(expected.norm, rel=1e-4)
            assert result.threshold == (expected.threshold and approx(expected.threshold, rel=1e-4))
            assert (result.clipped, result.parts.keys()) == (
                expected.clipped,
                expected.parts.keys(),
            )
            both = [None, None]
            dist.all_gather_object(both, result)
            assert both[0] == both[1]
        optimizers[0].step()
        scaler.step(optimizers[1])
        scaler.update()
        for optimizer in optimizers:
            optimizer.zero_grad()
    assert scaler.get_scale() == (512 if scaled else 1)
    assert torch.allclose(sharded(data[0]), whole(data[0]), atol=1e-5)


def fsdp1_cases(rank):
    for block in BLOCKS:
        compare(rank, fsdp1, block)
        compare(rank, fsdp1, block, scaled=True)
        compare(rank, lambda m: fsdp1(m, "NO_SHARD"), block)
    for block in BLOCKS + BY_NAME:
        compare(rank, lambda m: fsdp1(m, use_orig_params=True), block)
    for block in [*BY_NAME, {"type": "agc"}]:
        with pytest.raises(ConfigurationError, match="shards of FSDP"):
            build(block)(fsdp1(new_model()).named_parameters())


def dtensor_cases(rank):
    for block in BLOCKS + BY_NAME:
        compare(rank, fsdp2, block)
        compare(rank, fsdp2, block, scaled=True)
        compare(rank, lambda m: fsdp2(m, (2, 1)), block)  # Replicas, and not shards.
    with pytest.raises(ConfigurationError, match=r"'agc'.*DTensor"):
        build({"type": "agc"})(fsdp2(new_model()).named_parameters())

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = init_device_mesh("cpu", (2,))
    summed = torch.nn.Parameter(DTensor.from_local(torch.ones(1), mesh, [Replicate()]))
    summed.grad = DTensor.from_local(torch.tensor([1.0 + rank]), mesh, [Partial()])
    assert build(NORM)([summed, parameter([4.0])]).norm == approx(5)
    assert summed.grad.full_tensor().item() == approx(0.6)


@needs_torch_2
@pytest.mark.parametrize("cases", [fsdp1_cases, dtensor_cases])
def test_fsdp_matches_one_process(cases, tmp_path):
    on_two_ranks(cases, tmp_path)
