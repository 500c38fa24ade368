"""The clipper and a real GradScaler, in a plain loop."""

import math

import pytest
import torch
from pytest import approx

from allennlp_clip import attach
from tests.gradients.test_cases import AWKWARD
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


def started(scale=65536.0):
    scaler = real_scaler(init_scale=scale)
    scaler.scale(torch.tensor(1.0))
    return scaler


@pytest.mark.parametrize("already_unscaled", [False, True])
def test_the_limit_applies_to_unscaled_gradients(already_unscaled):
    p, scaler = parameter([0.5 * 65536, -3 * 65536]), started()
    optimizer = torch.optim.SGD([p], lr=1)
    if already_unscaled:
        scaler.unscale_(optimizer)
    assert build(VALUE)([p], optimizer=optimizer, scaler=scaler).norm == approx(3.0414, rel=1e-4)
    scaler.step(optimizer)
    scaler.update()
    assert p.tolist() == [0.5, 2]


@pytest.mark.filterwarnings("ignore:optimizer contains")
@pytest.mark.parametrize("kind", sorted(set(AWKWARD) - {"half", "mixed", "bfloat16"}))
def test_awkward_gradients_are_unscaled_once(kind):
    parameters = AWKWARD[kind]()
    expected = [wide(p.grad) / 4 for p in parameters]
    optimizer = torch.optim.SGD(parameters, lr=1)
    build({"type": "monitor"})(parameters, optimizer=optimizer, scaler=started(4.0))
    for p, gradient in zip(parameters, expected):
        assert torch.equal(wide(p.grad), gradient)


@pytest.mark.parametrize("policy", ["skip", "error"])
@pytest.mark.parametrize("block", EVERY_TYPE.values(), ids=EVERY_TYPE)
def test_an_overflow_skips_backs_off_and_is_not_recorded(block, policy):
    p, scaler, clipper = parameter([math.inf, 1]), started(), build(block, on_nonfinite=policy)
    optimizer, before = torch.optim.Adam([p]), clipper.state_dict()["rule"]
    assert clipper(named(p), optimizer=optimizer, scaler=scaler).skipped
    scaler.step(optimizer)
    scaler.update()
    assert (p.tolist(), scaler.get_scale(), len(optimizer.state)) == ([1, 1], 32768, 0)
    assert clipper.state_dict()["rule"] == before


def test_an_overflow_in_a_parameter_that_was_not_passed_is_a_skip():
    passed, other = parameter([1.0]), parameter([math.inf])
    optimizer = torch.optim.SGD([passed, other], lr=1)
    assert build(NORM)([passed], optimizer=optimizer, scaler=started()).skipped
    assert passed.grad is None and other.grad is None


def test_a_step_without_gradients_keeps_the_scaler_working():
    p, scaler = parameter([1.0]), started()
    p.grad, optimizer = None, torch.optim.SGD([p], lr=1)
    assert not build(NORM)([p], optimizer=optimizer, scaler=scaler).skipped
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 65536


def test_a_disabled_scaler():
    p, scaler = parameter([3.0, 4]), torch.cuda.amp.GradScaler(enabled=False)
    assert build(NORM)([p], optimizer=torch.optim.SGD([p], lr=1), scaler=scaler).norm == 5


def test_misuse_is_explained():
    p, scaler = parameter([1.0]), started()
    optimizer = torch.optim.SGD([p], lr=1)
    with pytest.raises(ValueError, match="optimizer="):
        build(NORM)([p], scaler=scaler)
    with pytest.raises(RuntimeError, match="has not scaled"):
        build(NORM)([p], optimizer=optimizer, scaler=real_scaler())
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match=r"after scaler\.step"):
        build(NORM)([p], optimizer=optimizer, scaler=scaler)


def test_a_loss_that_is_not_finite_counts_for_nothing_towards_a_higher_scale():
    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    optimizers = [torch.optim.SGD([each], 0.1) for each in weights]
    clippers, scales = [build(NORM), build(NORM)], []
    scaler = real_scaler(init_scale=8.0, growth_interval=2)
    for factor in (1, math.nan, math.nan, 1, math.nan, 1, 1):
        loss = factor * sum(each.sum() for each in weights)
        scaler.scale(loss).backward()
        for clipper, each, optimizer in zip(clippers, weights, optimizers):
            clipper([each], optimizer, scaler, loss=loss)
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [8, 8, 8, 16, 16, 16, 32]


def with_a_bad_loss_on_one_rank(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), real_scaler(init_scale=8.0)
    clipping = attach(NORM, model, optimizer, scaler)
    for factor in (1, math.nan if rank else 1, 1):
        optimizer.zero_grad()
        loss = model(torch.ones(2)).sum() * factor
        clipping.observe(loss)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == clipping.last_result.loss_scale == 8
    assert all(each.isfinite().all() for each in model.parameters())


@pytest.mark.slow
def test_every_rank_keeps_its_scale_when_one_has_a_bad_loss(tmp_path):
    on_ranks(with_a_bad_loss_on_one_rank, tmp_path)
