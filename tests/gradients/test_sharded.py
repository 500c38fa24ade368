"""Sharded gradients on two real processes, against the same model in one."""

import copy
import math
import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # If first imported under a group, it keeps it as a default argument.
from pytest import approx

from allennlp_clip import ConfigurationError, Replicas, Shards
from allennlp_clip.gradients.losses import BatchLosses
from allennlp_clip.gradients.tensors.compat import TORCH
from tests.support.pretend import pretend_devices
from tests.support.processes import assert_same_on_all_ranks, gloo_threads, on_ranks
from tests.support.tensors import (
    EVERY_TYPE,
    NORM,
    VALUE,
    build,
    named,
    needs_torch_2,
    parameter,
    real_scaler,
)

BLOCKS = [
    {"type": "norm", "max_norm": 0.05},
    {"type": "norm", "max_norm": 0.01, "norm_type": "inf"},
    {"type": "norm", "max_norm": 0.2, "norm_type": 1},
    {"type": "value", "clip_value": 0.01},
    {"type": "autoclip"},
    {"type": "skip_spikes"},
]
BY_NAME = [
    {"type": "autoclip", "scope": "layer"},
    {"type": "adagc", "warmup_steps": 1},
    {"type": "groups", "groups": [[[r"^0\.weight"], BLOCKS[0]]], "default": BLOCKS[3]},
]


@contextmanager
def all_reduces(block, skipped=False):
    """One, and one more for maxima or after a clamp."""
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        yield
    assert spy.call_count == 1 + (
        "inf" in str(block) or ("clip_value" in str(block) and not skipped)
    )


def declared_shards(rank):
    world = {"process_group": dist.group.WORLD}
    p = parameter([3.0 + rank])
    with all_reduces(NORM):
        assert build(NORM)([p], **world).norm == approx(5)
    assert p.grad.item() == approx([0.6, 0.8][rank])

    p = parameter([[0.5], [4.0]][rank])
    with all_reduces(VALUE):
        assert build(VALUE)([p], **world).clipped
    assert p.grad.item() == [0.5, 1][rank]

    # Only rank 1 has an element above 3. The whole norm is above 4.5, and no element is.
    clamps = [{"type": "value", "clip_value": limit} for limit in (4.5, 3, 3, 2)]
    p = parameter([[2.5, 0.0], [4.0, 1.0]][rank])
    result = build({"type": "chain", "clippers": clamps})([p], **world)
    assert [part.clipped for part in result.parts.values()] == [False, True, False, True]
    assert (p.grad.tolist(), result.norm_after) == ([2, rank], approx(3))
    assert_same_on_all_ranks(repr(result))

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


def extreme_shards(rank):
    """Their powers fit in no float64. One rank has them on the host, and one on a device."""
    for size, dtype in [(1e200, torch.float64), (1e-200, torch.float64), (1e30, torch.float32)]:
        for norm_type, whole in [(1, 7), (2, 5), (20, (3**20 + 4**20) ** 0.05), ("inf", 4)]:
            rule = build({"type": "norm", "max_norm": 1e300, "norm_type": norm_type})
            for last in (0.0, math.inf, math.nan):
                gradient = torch.tensor([(3 + rank) * size, last if rank else 0], dtype=dtype)
                is_on_a_device = rank and TORCH >= (2, 6)
                with pretend_devices() if is_on_a_device else nullcontext():
                    p = parameter(gradient.cuda() if is_on_a_device else gradient)
                    result = rule([p], process_group=dist.group.WORLD)
                assert result.norm == approx(last or whole * size, abs=0, rel=1e-6, nan_ok=True)
                assert_same_on_all_ranks(repr(result))


def on_devices(rank):
    """The ranks' scales differ here, so each must take out its own before the sum."""
    device = "cuda" if TORCH >= (2, 6) else "cpu"
    with pretend_devices() if device == "cuda" else nullcontext():
        p = parameter(torch.tensor([(3.0 + rank) * 8**rank], device=device))
        scaler = real_scaler(init_scale=8.0**rank)
        scaler.scale(torch.tensor(0.0, device=device))
        losses = BatchLosses(torch.tensor([[1.0, 2.0], [math.nan, 5.0]][rank], device=device))
        result = build(NORM)(
            [p], torch.optim.SGD([p], 1), scaler, loss=losses, process_group=dist.group.WORLD
        )
    assert (result.norm, result.loss, result.nonfinite_batches) == (approx(5), 4, 1)
    assert p.grad.item() == approx([0.6, 0.8][rank])


def awkward_shards(rank):
    extreme_shards(rank)
    on_devices(rank)


@pytest.mark.slow
def test_shards_of_any_size_on_any_device(tmp_path):
    on_ranks(awkward_shards, tmp_path)


def test_the_exchange_does_not_grow_with_the_ranks():
    sizes = []
    for ranks in (2, 512):

        def among_equals(buffer, operation, group, ranks=ranks):
            sizes.append(buffer.element_size() * len(buffer))
            buffer *= ranks

        with mock.patch.multiple(
            dist,
            create=True,
            is_initialized=lambda: True,
            all_reduce=among_equals,
            get_world_size=lambda group=None, ranks=ranks: ranks,
            get_rank=lambda group=None: 0,
            get_backend_config=lambda group: "cpu:gloo",
        ):
            result = build(NORM)([parameter([2.0]) for _ in range(1000)], process_group=Shards())
        assert result.norm == approx(2 * (1000 * ranks) ** 0.5)
    assert sizes[0] == sizes[1] < 33_000


@pytest.mark.slow
def test_shards_that_do_not_describe_themselves(tmp_path):
    on_ranks(declared_shards, tmp_path)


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
        with all_reduces(block, poisoned):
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


@pytest.mark.slow
@needs_torch_2
@pytest.mark.parametrize("cases", [fsdp1_cases, dtensor_cases])
def test_fsdp_matches_one_process(cases, tmp_path):
    on_ranks(cases, tmp_path)


def mixed_cases(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    # A DTensor beside a shard that only the declared group describes.
    spread = torch.nn.Parameter(
        DTensor.from_local(torch.ones(1), init_device_mesh("cpu", (2,)), [Shard(0)])
    )
    spread.grad = DTensor.from_local(
        torch.tensor([[3.0], [0.0]][rank]), spread.device_mesh, [Shard(0)]
    )
    monitor = build({"type": "monitor"})
    assert monitor([spread, parameter([6.0])], process_group=dist.group.WORLD).norm == approx(9)
    assert monitor([spread, parameter([4.0])]).norm == approx(5)
    alone = [dist.new_group([i]) for i in range(2)][rank]
    with pytest.raises(ConfigurationError, match="process_group= has ranks"):
        monitor([spread, parameter([6.0])], process_group=alone)

    # The loss is the mean over the ranks, if they are known to share the weights.
    assert monitor([parameter([1.0])], loss=1.0 + rank).loss == 1 + rank
    for declared in (Replicas(), dist.group.WORLD):
        assert monitor([parameter([1.0])], loss=1.0 + rank, process_group=declared).loss == 1.5
        taken = monitor([parameter([1.0])], loss=[1, math.nan][rank], process_group=declared)
        assert (taken.skipped, taken.loss, taken.nonfinite_batches) == (False, 1, 1)
        assert monitor([parameter([1.0])], loss=math.nan, process_group=declared).skipped

    ddp = torch.nn.parallel.DistributedDataParallel(
        torch.nn.ModuleDict({"enc": torch.nn.Linear(1, 1)})
    )
    pairs = [*ddp.named_parameters(), ("loss.temperature", parameter([1.0]))]
    assert list(build({**NORM, "scope": "module"})(pairs).parts) == ["enc", "loss"]
    assert monitor(pairs, loss=1.0 + rank).loss == 1.5


def four_rank_cases(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    p = parameter([3.0 + rank % 2])  # With the marks that fairscale's FSDP leaves.
    p._is_sharded, p._full_param_padded = True, torch.empty(2)
    assert build({"type": "monitor"})([p], process_group=pair).norm == approx(5)
    with pytest.raises(ConfigurationError, match=r"over 2 ranks.*process_group="):
        build(NORM)([p])

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(
        torch.nn.Sequential(torch.nn.Linear(4, 4)), mesh["tensor"], {"0": ColwiseParallel()}
    )
    with pytest.raises(ConfigurationError, match="FSDP1 over tensor parallelism"):
        build(NORM)(fsdp1(model, device_mesh=mesh["data"], use_orig_params=True).named_parameters())


@pytest.mark.slow
@needs_torch_2
@pytest.mark.parametrize("cases, ranks", [(mixed_cases, 2), (four_rank_cases, 4)])
def test_several_ways_of_sharding_at_once(cases, ranks, tmp_path):
    on_ranks(cases, tmp_path, ranks)


def released_group(rank):
    clipper = build({"type": "autoclip"})
    assert clipper([parameter([3.0 + rank])], process_group=dist.group.WORLD).norm == approx(5)
    assert gloo_threads()
    dist.barrier()
    dist.destroy_process_group()
    assert not gloo_threads()


@pytest.mark.slow
@needs_torch_2
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_clipper_does_not_keep_a_groups_threads_alive(tmp_path):
    on_ranks(released_group, tmp_path)
