"""A model that is cut into stages is clipped as it is in one piece."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from allennlp_clip import ConfigurationError, Replicas, Stages, attach
from tests.support import oracle
from tests.support.logs import steps
from tests.support.processes import assert_same_on_all_ranks, on_ranks
from tests.support.tensors import NORM, build, close, parameter, real_scaler

pytestmark = pytest.mark.slow

RATES = 0.5, 2.0
BY_NAME = {"type": "groups", "groups": [[["^second"], oracle.BLOCKS["value"]]], "default": NORM}
LARGEST = {**NORM, "norm_type": "inf"}
CASES = [
    *(
        (block, "SGD")
        for block in (*oracle.BLOCKS.values(), "auto", "agc", "adagc", BY_NAME, LARGEST)
    ),
    ("auto", "Adam"),
    ({"type": "auto", "max_update": 0.01}, "Adam"),
    ({**NORM, "max_learning_rate": 0.1}, "Adam"),
]


def train(block, kind, folder, stage=None, process_group=None, scaler=None):
    """
    Trains the oracle's network, or one of its two layers, each at a rate of its own. The last bias
    joins on the third step. A stage takes its gradients from a whole copy, in place of a schedule.
    """
    net, data = oracle.Net().double(), oracle.rows(40, nan=2)
    names = ["first", "second"] if stage is None else [["first", "second"][stage]]
    model = torch.nn.ModuleDict({name: getattr(net, name) for name in names})
    groups = [{"params": net.first.parameters()}, {"params": [net.second.weight]}]
    groups = [{**group, "lr": rate} for group, rate in zip(groups, RATES)]
    optimizer = getattr(torch.optim, kind)(groups if stage is None else [groups[stage]], 1.0)
    clipping = attach(block, model, optimizer, scaler, folder, process_group=process_group)
    for step, batch in enumerate(zip(*data), 1):
        if step == 3 and stage != 0:
            optimizer.add_param_group({"params": [net.second.bias], "lr": 0.25})
        net.zero_grad()
        loss = net(*batch)
        clipping.observe(None if stage == 0 else loss)
        (scaler.scale(loss) if scaler else loss).backward()
        scaler.step(optimizer) if scaler else optimizer.step()
        scaler and scaler.update()
        for source, layer in enumerate([net.first, net.second]) if stage is not None else ():
            for tensor in layer.parameters():
                source_rank = dist.get_process_group_ranks(process_group.group)[source]
                dist.broadcast(tensor.data, source_rank, process_group.group)
    clipping.close()
    return [tensor.detach() for tensor in net.parameters()]


def same_as_one_process(rank, expected, folder):
    for i, (case, weights) in enumerate(zip(CASES, expected)):
        found = train(*case, folder / f"stages{i}", rank, Stages(dist.group.WORLD))
        for got, want in zip(steps(folder / f"stages{i}"), steps(folder / f"whole{i}")):
            keys = "norm", "loss", "threshold", "largest", "learning_rate", "learning_rate_in_force"
            figures = [{key: line.get(key) for key in keys} for line in (got, want)]
            assert figures[0] == close(figures[1], 1e-6), (case, got["step"])
        torch.testing.assert_close(found, weights, atol=1e-6, rtol=1e-6, msg=str(case))
    scaler = real_scaler(init_scale=64.0)
    found = train(*CASES[0], None, rank, Stages(dist.group.WORLD), scaler)
    torch.testing.assert_close(found, expected[0])
    assert_same_on_all_ranks(scaler.get_scale())


def test_every_rule_acts_as_on_the_whole_model(tmp_path):
    pytest.importorskip("torch.distributed.pipelining")
    expected = [train(*case, tmp_path / f"whole{i}") for i, case in enumerate(CASES)]
    went_back = steps(tmp_path / f"whole{CASES.index(('auto', 'Adam'))}")
    assert any("rollback" in line for line in went_back)
    on_ranks(same_as_one_process, tmp_path, 2, expected, tmp_path)


def beside_another_job(rank, expected, folder):
    pipelines, replicas = ([0, 2], [1, 3]), ([0, 1], [2, 3])
    groups = [dist.new_group(ranks) for ranks in (*pipelines, *replicas)]
    if rank < 4:
        declared = Stages(groups[rank % 2], within=Replicas(groups[2 + rank // 2]))
        found = train("auto", "SGD", folder, rank // 2, declared)
        torch.testing.assert_close(found, expected)
    assert [line["step"] for line in steps(folder)] == list(range(1, 41))


def test_stages_with_replicas_that_leave_a_rank_out(tmp_path):
    pytest.importorskip("torch.distributed.pipelining")
    on_ranks(beside_another_job, tmp_path, 5, train("auto", "SGD", None), tmp_path)


def stages_with_the_same_names(rank, folder):
    """Each has one layer named "0". The second's output is ten times as large, and then NaN."""
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.ones_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    block = {"type": "monitor", "log_activations_every": 100}
    clipping = attach(block, model, optimizer, None, folder, process_group=Stages(dist.group.WORLD))
    for step in range(3):
        model[0].weight.data.fill_(math.nan if rank and step else 1)
        optimizer.zero_grad()
        output = model(torch.full((1, 1), 10.0**rank))
        clipping.observe(output.sum() if rank else None)
        output.sum().backward()
        optimizer.step()
    clipping.close()


def test_what_is_seen_inside_the_model_is_named_by_its_stage(tmp_path):
    on_ranks(stages_with_the_same_names, tmp_path, 2, tmp_path)
    first, _, last = steps(tmp_path)
    seen = {name: (layer["activation"], layer["norm"]) for name, layer in first["layers"].items()}
    assert seen == {"stage0.0": (1, 1), "stage1.0": (10, 10)}
    assert (last["nonfinite_module"], last["nonfinite_cause"]) == ("stage1.0", "weight")


def bare_calls(rank):
    clipper, own = (
        build(NORM),
        [parameter([3.0])] if rank else [parameter([4.0]), parameter([12.0])],
    )
    named = [(str(i), tensor) for i, tensor in enumerate(own)]
    result = clipper(named, process_group=Stages(None))
    assert (result.norm, result.largest) == (approx(13), "stage0.1")
    assert own[0].grad.item() == approx((3 if rank else 4) / 13 * NORM["max_norm"])
    gather, reduce = mock.Mock(), mock.Mock(wraps=dist.all_reduce)
    with mock.patch.multiple(dist, all_gather_object=gather, all_reduce=reduce):
        clipper(named, process_group=Stages(None))
    assert (gather.call_count, reduce.call_count) == (0, 2)

    with pytest.raises(ValueError if rank else ConfigurationError, match="got no parameters"):
        clipper([] if rank else named, process_group=Stages(None))
    with pytest.raises(ConfigurationError, match=r"\[0, 1\] hold copies or shards of one stage"):
        clipper(named, process_group=Stages(None, within=Replicas()))
    assert clipper(named, process_group=Stages(None)).norm == approx(NORM["max_norm"])


def test_a_bare_call_and_refusals_that_leave_no_stage_waiting(tmp_path):
    on_ranks(bare_calls, tmp_path)


def test_stages_need_ranks():
    with pytest.raises(ConfigurationError, match="init_process_group"):
        build(NORM)([parameter([1.0])], process_group=Stages(None))
