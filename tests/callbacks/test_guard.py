"""The live guard: what it judges by, when it gives up, and that it works on shards."""

import math
import os
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx

from allennlp_clip import (
    ConfigurationError,
    DivergenceError,
    Pipeline,
    attach,
)
from allennlp_clip.callbacks.guard import snapshots
from tests.callbacks.test_wrappers import start, train
from tests.conformance import adapters
from tests.conformance.plan import Trained, assert_same
from tests.conformance.test_divergence import (
    FAULT,
    FAULTS,
    NAN_WEIGHT,
    ROLLBACK,
    Faulty,
    adam,
    data,
    loss_of,
    plan,
)
from tests.gradients.test_sharded import fsdp2
from tests.support.logs import column, steps
from tests.support.processes import assert_same_on_all_ranks, on_ranks
from tests.support.tensors import build, needs_torch_2

STOP = {**ROLLBACK, "on_divergence": "stop"}
NOISE = np.random.RandomState(0).lognormal(0, 0.1, 2000)
FALLING = (0.3 + 2 * np.exp(-np.arange(2000) / 30)) * NOISE


def shown(block, losses=(), metrics=(), folder=None, rate=0.001):
    """Shows the guard some figures, whatever the weights do. Returns each step's result."""
    (model, optimizer), results = start(), []
    optimizer.param_groups[0]["lr"] = rate
    clipping = attach(block, model, optimizer, log_dir=folder)
    for i in range(max(len(losses), len(metrics))):
        clipping.observe(losses[i] if len(losses) else None, metric=metrics[i] if metrics else None)
        train(model, optimizer)
        results.append(clipping.last_result)
    return results


@pytest.mark.parametrize(
    "losses",
    [
        FALLING,
        FALLING - 5,
        FALLING * np.random.RandomState(1).choice([1, 5, 25], 2000),
        np.concatenate([FALLING[:300], 50 * FALLING[300:303], FALLING[303:600]]),
        np.concatenate([FALLING[:300], FALLING[300:600] + 0.2]),
        np.linspace(0, 0.01, 600) * NOISE[:600],
        np.linspace(0.7, 3, 600) * NOISE[:600],
    ],
    ids=["plain", "negative", "summed", "spike", "harder", "kl", "adversary"],
)
@pytest.mark.parametrize("action", ["warn", "stop", "rollback"])
def test_no_false_alarm(caplog, losses, action):
    results = shown({**ROLLBACK, "on_divergence": action}, losses)
    assert not any(each.rollback or each.skipped for each in results)
    assert "diverged" not in caplog.text and (action != "warn" or not caplog.messages)


def test_a_new_phase_is_no_trap(caplog):
    phases = np.concatenate([FALLING[:300], 1 + FALLING[:500]])
    assert len(shown(STOP, phases)) == 800
    results = shown(ROLLBACK, np.concatenate([FALLING[:300], 2 * NOISE[:500]]))
    went_back, undone = caplog.messages
    assert "goes back" in went_back and "the data or the task that has changed" in undone
    moves = [each.rollback for each in results if each.rollback]
    assert 0 < len(moves) <= 10 and sum(move.steps_lost for move in moves) == 0
    assert not any(each.skipped or each.learning_rate_factor < 1 for each in results)


def test_a_rise_that_comes_again_at_a_lower_rate_gives_the_rate_back(caplog):
    relapse = np.concatenate([FALLING[300:320], 9 * NOISE[:10]])
    results = shown(ROLLBACK, np.concatenate([FALLING[:300], *[relapse] * 30]))
    factors = [each.learning_rate_factor for each in results]
    assert min(factors) == approx(0.2) and set(factors[500:]) == {1}
    assert sum(bool(each.rollback) for each in results) == 2
    assert caplog.text.count("SGD's rate of 0.001 is given back") == 1


def test_roll_backs_that_do_not_help_end_in_a_stop(tmp_path):
    rows = data()
    rows[1][FAULT::15] = NAN_WEIGHT
    with pytest.raises(DivergenceError, match="4 roll-backs have not helped"):
        adapters.plain(plan(ROLLBACK, rows, tmp_path))
    assert sum("rollback" in line for line in steps(tmp_path)) == 4


def test_it_warns_again_after_an_alarm_that_has_passed(caplog):
    trouble = 9 * NOISE[:70]
    shown({"type": "monitor"}, np.concatenate([FALLING[:300], trouble, FALLING[300:700], trouble]))
    assert [each.split(" since ")[1][:8] for each in caplog.messages] == ["step 301", "step 771"]


def test_a_run_that_is_still_learning_is_warned_of_and_not_stopped(caplog):
    model, optimizer = start()
    clipping = attach(STOP, model, optimizer)
    for step, loss in enumerate([*FALLING[:200], *(3000 * NOISE[:100] * 0.96 ** np.arange(100))]):
        optimizer.param_groups[0]["lr"] = 0.001 if step < 200 else 0.01
        clipping.observe(loss)
        train(model, optimizer)
    assert "The learning rate had risen from 0.001 to 0.01" in caplog.text


def test_a_rate_that_is_too_high_from_the_start_is_cut(tmp_path):
    fast = plan(ROLLBACK, data(), tmp_path)
    fast.new_optimizer = lambda parameters: torch.optim.SGD(parameters, 1)
    assert loss_of(adapters.plain(fast)) < 0.2
    assert column(tmp_path, "learning_rate_factor")[-1] < 0.3


@pytest.mark.parametrize("every", [1, 40])
def test_a_reward_is_judged_in_place_of_the_loss(tmp_path, every):
    rewards = np.concatenate([3 - FALLING[:400], 0.5 * NOISE[:200]]).tolist()
    given = [reward if i % every == 0 else None for i, reward in enumerate(rewards)]
    block, losses = {**STOP, "divergence_metric": "+reward"}, np.linspace(0.001, 5, 600)
    assert len(shown(block, losses[:400], given[:400])) == 400
    with pytest.raises(DivergenceError, match="reward had been") as stopped:
        shown(block, losses, given, tmp_path)
    assert 360 < stopped.value.step <= 401


@pytest.mark.parametrize("losses", [[None] * 100, np.linspace(0, 1, 300) * NOISE[:300]])
def test_with_no_usable_signal_it_says_so(caplog, losses):
    shown(STOP, losses)
    (message,) = caplog.messages
    assert "only on values that are not finite" in message


@pytest.mark.parametrize(
    "rate, gradient, word", [(0, 1.0, "rate has been 0"), (1, 0.0, "exactly 0"), (1, math.nan, "")]
)
def test_a_run_that_is_not_learning_is_named_once(caplog, rate, gradient, word):
    model, optimizer = start()
    optimizer.param_groups[0]["lr"] = rate
    attach("monitor", model, optimizer)
    train(model, optimizer, 45, gradient=(gradient, gradient))
    (message,) = [each for each in caplog.messages if "since step 1" in each]
    assert word in message


def test_a_roll_back_comes_before_the_limit_on_skips():
    losses = [*FALLING[:100], *[math.nan] * 70, *FALLING[170:200]]
    results = shown({**ROLLBACK, "max_consecutive_skips": 3}, losses)
    assert [i for i, each in enumerate(results, 1) if each.rollback] == [103]
    assert not results[-1].skipped


def test_snapshots_that_will_not_fit_are_refused_on_the_first_step(monkeypatch):
    monkeypatch.setattr(snapshots, "_free_memory", lambda: 20)
    model, optimizer = start(torch.optim.Adam)
    attach(ROLLBACK, model, optimizer)
    with pytest.raises(ConfigurationError, match=r"need .* MB.*Use 'stop'"):
        train(model, optimizer)


def started_without_torchrun(rank):
    del os.environ["LOCAL_WORLD_SIZE"]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    attach(ROLLBACK, model, optimizer)
    model(torch.ones(1000)).backward()
    room = mock.patch.object(snapshots, "_free_memory", lambda: 12_000)  # Each rank needs 8,000.
    with room, pytest.raises(ConfigurationError, match=r"only 0\.006 MB is free"):
        optimizer.step()


@pytest.mark.slow
def test_the_memory_check_counts_every_rank_of_the_machine(tmp_path):
    on_ranks(started_without_torchrun, tmp_path)


def test_a_caller_that_cannot_act_refuses_the_key():
    model, _ = start()
    for call in (build(ROLLBACK), build(STOP), Pipeline(ROLLBACK).clip):
        with pytest.raises(ConfigurationError, match="on_divergence"):
            call(model, torch.optim.SGD(model.parameters(), 1))


@pytest.mark.parametrize("key, value", [("on_divergence", "retry"), ("divergence_metric", "loss")])
def test_bad_values(key, value):
    with pytest.raises(ConfigurationError, match=f"{key}.*{value}"):
        build({"type": "auto", key: value})


def sharded_loop(wrap, block, rows, rank):
    model = wrap(Faulty())
    optimizer = adam(list(model.parameters()))
    clipping = block and attach(block, model, optimizer)
    for step, (x, weight) in enumerate(zip(*rows)):
        if weight[0] == 3:  # The model's own way to make a NaN would not reach a shard.
            first = next(model.parameters()).data
            getattr(first, "_local_tensor", first).fill_(math.nan)
            weight = weight / 3
        optimizer.zero_grad()
        loss = model(x[2 * rank :][:2], weight)
        clipping and clipping.observe(loss)
        loss.backward()
        optimizer.step()
        if clipping and step % 50 == 0:
            assert_same_on_all_ranks(repr(clipping.last_result))
    whole = Faulty()
    for parameter, own in zip(whole.parameters(), model.parameters()):
        parameter.data = own.full_tensor() if hasattr(own, "full_tensor") else own.data
    assert_same_on_all_ranks([p.tolist() for p in whole.parameters()])
    return Trained(whole, None, None)


def two_ranks(rank):
    for wrap in (torch.nn.parallel.DistributedDataParallel, fsdp2):
        clean = sharded_loop(wrap, None, data(), rank)
        assert_same(clean, sharded_loop(wrap, ROLLBACK, data(), rank))
        for rows in FAULTS.values():
            assert loss_of(sharded_loop(wrap, ROLLBACK, rows, rank)) < loss_of(clean) + 0.02
        with pytest.raises(DivergenceError, match=f"since step {FAULT + 1}"):
            sharded_loop(wrap, STOP, FAULTS["nan"], rank)
    with pytest.raises(ConfigurationError, match=r"rollback.*other ranks"):
        attach(ROLLBACK, *start())


@pytest.mark.slow
@needs_torch_2
def test_ddp_and_fsdp2(tmp_path):
    on_ranks(two_ranks, tmp_path)


def zero_stages(rank, folder):
    for stage in range(4):
        trained = adapters.deepspeed(plan(ROLLBACK, FAULTS["rate"], folder / str(stage)), stage)
        assert_same_on_all_ranks([each.tolist() for each in trained.weights])
        assert loss_of(trained) < 0.1
        (event,) = [line for line in steps(folder / str(stage)) if "rollback" in line]
        losses = column(folder / str(stage), "loss")
        went_back = event["step"]
        assert losses[went_back] < 0.2 < np.median(losses[went_back - 5 : went_back])


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_every_zero_stage_on_two_ranks(tmp_path):
    on_ranks(zero_stages, tmp_path, 2, tmp_path)
