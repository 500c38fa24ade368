"""The update's measure and the rate factor, on every adapter."""

import math
from dataclasses import replace

import pytest
import torch
from pytest import approx

from allennlp_clip import ConfigurationError, Decision, GradientClipper
from tests.conformance.adapters import every_adapter, needs
from tests.conformance.plan import DEVICE, Model, Plan, assert_same, our_warnings
from tests.conformance.test_promises import SOUND, scalings
from tests.support import oracle
from tests.support.logs import column
from tests.support.tensors import close

CALM = oracle.rows(steps=40, spike=None)


def adam(rate):
    return lambda parameters: torch.optim.Adam(parameters, rate)


def assert_close(first, second):
    assert all(torch.allclose(a, b, atol=1e-6) for a, b in zip(first.weights, second.weights))


class Halving(GradientClipper):
    def clip(self, gradients):
        return Decision(learning_rate_factor=0.5)


@needs("whole steps")
def the_update_is_measured(adapter, folder):
    after = [list(Model().parameters())]
    for count in (1, 2, 3):
        plan = Plan("monitor", [each[:count] for each in SOUND], folder, new_optimizer=adam(0.01))
        after.append(adapter.train(plan).weights)
    expected = []
    for old, new in zip(after, after[1:]):
        sizes = [max(float(w.detach().square().mean()), 0.05**2) for w in old]
        moves = [float((a - b).detach().square().sum()) for a, b in zip(old, new)]
        expected.append(math.sqrt(sum(m / size for m, size in zip(moves, sizes)) / 26))
    if adapter.is_on_a_gpu:  # It reaches the host with the next step's norms.
        expected = [None, *expected[:-1]]
    assert column(folder, "update_ratio") == close(expected, 1e-3)


@needs("whole steps")
def a_ceiling_scales_the_whole_schedule_and_no_scheduler_sees_it(adapter, folder):
    for scaled in scalings(adapter):
        block = {"type": "monitor", "max_learning_rate": 0.01}
        plan = Plan(block, SOUND, folder / str(scaled), scaled, new_optimizer=adam(0.3), gamma=0.8)
        lower = replace(plan, block="monitor", new_optimizer=adam(0.01), folder=folder / "lower")
        for resume in (False, True):
            assert_close(
                adapter.train(replace(plan, save_at=3, resume=resume)), adapter.train(lower)
            )
        assert column(plan.folder, "learning_rate") == approx([0.3 * 0.8**i for i in range(6)])
        assert column(plan.folder, "learning_rate_factor") == approx([1 / 30] * 6)


@needs("no whole steps")
def a_key_for_the_rate_is_refused(adapter, folder):
    with pytest.raises(ConfigurationError, match=r"max_learning_rate.*fused back pass"):
        adapter.train(Plan({"type": "monitor", "max_learning_rate": 0.01}, SOUND, folder))


@needs("whole steps")
def a_rules_own_factor_works(adapter, folder):
    halved = adapter.train(Plan(Halving(), SOUND, folder, new_optimizer=adam(0.02)))
    stock = Plan(None, SOUND, folder, new_optimizer=adam(0.01), own_limit=False)
    assert_close(halved, adapter.train(stock))


@needs("whole steps")
def auto_goes_back_from_a_ruinous_rate_and_resumes_exactly(adapter, folder):
    for scaled in scalings(adapter):
        plan = Plan("auto", CALM, folder / str(scaled), scaled, new_optimizer=adam(10), save_at=22)
        with our_warnings() as warnings:
            whole = adapter.train(plan)
        assert "goes back to its state of step 0" in warnings[0]
        assert "Adam's learning rate of 10 " in warnings[1]
        assert len(warnings) == 3 and "Next time, ask for" in warnings[2]
        losses, factors = (column(plan.folder, key) for key in ("loss", "learning_rate_factor"))
        assert factors[:10] == [1] * 10 and max(factors[11:]) < 0.01
        assert max(losses[-5:]) < 0.5 * losses[0]
        assert_same(whole, adapter.train(replace(plan, resume=True)))


class FarAway(Model):
    """A line whose weights start small, and have far to go."""

    def forward(self, x, weight, labels=None):
        with torch.autocast(DEVICE, enabled=False):
            unused = sum(each.sum() for each in self.second.parameters()).to(x.device)
            target = x @ torch.tensor([5.0, -20, 40], device=x.device)
            return (self.first(x) - target[:, None]).square().mean() / 100 + 0 * unused


@needs("whole steps")
def auto_lets_long_steps_stand_while_the_loss_falls(adapter, folder):
    plan = Plan("auto", CALM, folder, new_model=FarAway, new_optimizer=adam(0.5))
    with our_warnings() as warnings:
        watched = adapter.train(plan)
    assert not warnings and column(folder, "update_ratio")[1] > 0.5
    assert_same(watched, adapter.train(replace(plan, block={"type": "auto", "max_update": None})))


@needs("whole steps")
def auto_leaves_a_healthy_rate_exactly_alone(adapter, folder):
    plan = Plan("auto", CALM, folder, new_optimizer=adam(0.01))
    with our_warnings() as warnings:
        bounded = adapter.train(plan)
    assert not warnings
    assert_same(bounded, adapter.train(replace(plan, block={"type": "auto", "max_update": None})))


test_rate = every_adapter(
    [
        the_update_is_measured,
        a_ceiling_scales_the_whole_schedule_and_no_scheduler_sees_it,
        a_key_for_the_rate_is_refused,
        a_rules_own_factor_works,
        auto_goes_back_from_a_ruinous_rate_and_resumes_exactly,
        auto_lets_long_steps_stand_while_the_loss_falls,
        auto_leaves_a_healthy_rate_exactly_alone,
    ]
)
