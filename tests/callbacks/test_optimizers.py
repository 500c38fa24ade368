"""Optimizers that hold others, keep their own copy of the weights, or set their own rate."""

import copy
import math

import pytest
import torch
from pytest import approx

from allennlp_clip import attach
from tests.support.logs import column


def fit(new_optimizer, block, folder=None, steps=150, new_scheduler=None):
    """Returns the loss of a small classifier on new rows."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(10, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)
    model, teacher = torch.nn.Sequential(*layers), torch.randn(10, 4)
    optimizer = new_optimizer(list(model.parameters()))
    scheduler = new_scheduler and new_scheduler(optimizer)
    clipping = block and attach(block, model, optimizer, log_dir=folder)

    def loss_on(x):
        labels = (x @ teacher + torch.randn(len(x), 4)).argmax(1)
        return torch.nn.functional.cross_entropy(model(x), labels)

    getattr(optimizer, "train", lambda: None)()
    for x in torch.randn(steps, 32, 10):
        optimizer.zero_grad()
        loss = loss_on(x)
        loss.backward()
        clipping and clipping.observe(loss)
        optimizer.step()
        scheduler and scheduler.step()
    getattr(optimizer, "eval", lambda: None)()
    return loss_on(torch.randn(2000, 10)).item()


@pytest.mark.slow
def test_a_second_copy_of_the_weights_is_shortened_with_them():
    def at(rate):
        return lambda parameters: module.AdamWScheduleFree(parameters, rate)

    module = pytest.importorskip("schedulefree")
    assert fit(at(1), "auto") < min(fit(at(1), None), fit(at(0.03), None) + 0.05)


@pytest.mark.slow
def test_one_that_finds_its_own_rate_is_left_alone_with_one_message(tmp_path, caplog):
    prodigy = pytest.importorskip("prodigyopt").Prodigy
    assert fit(prodigy, "auto", tmp_path) < fit(prodigy, None) + 0.02
    (message,) = caplog.messages
    assert "Prodigy finds its own rate" in message
    assert set(column(tmp_path, "learning_rate_factor")) == {1}


@pytest.mark.slow
def test_one_that_ignores_its_groups_rate_is_left_alone_with_one_message(tmp_path, caplog):
    module = pytest.importorskip("transformers.optimization")
    given = {"new_scheduler": module.AdafactorSchedule}
    assert fit(module.Adafactor, "auto", tmp_path, **given) < fit(module.Adafactor, None) + 0.02
    (message,) = caplog.messages
    assert "cannot lower the rate" in message and "Adafactor" in message
    assert set(column(tmp_path, "learning_rate_factor")) == {1}


def test_one_that_ignores_its_rate_without_saying_so_is_found_out(tmp_path, caplog):
    class Deaf(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data -= 2 * p.grad.sign()

    assert math.isfinite(fit(lambda parameters: Deaf(parameters, 1), "auto", tmp_path))
    assert "Deaf takes steps that do not follow its learning rate" in caplog.text
    assert column(tmp_path, "learning_rate_factor")[-1] == 1


class AsAttributes:
    def __init__(self, parameters, rate):
        self.matrices = torch.optim.RMSprop(parameters[::2], rate)
        self.rest = torch.optim.AdamW(parameters[1::2], rate)

    @property
    def both(self):
        return self.matrices, self.rest

    @property
    def param_groups(self):
        return [group for each in self.both for group in each.param_groups]

    def zero_grad(self):
        for each in self.both:
            each.zero_grad()

    def step(self):
        for each in self.both:
            each.step()


class InAList(AsAttributes):
    both = None

    def __init__(self, parameters, rate):
        self.both = list(AsAttributes(parameters, rate).both)


@pytest.mark.parametrize("holder", [AsAttributes, InAList])
def test_a_ceiling_and_a_snapshot_cover_both_of_two_that_one_holds(holder):
    ceiling = {"type": "monitor", "max_learning_rate": 0.01}
    expected = fit(lambda parameters: holder(parameters, 0.01), None, steps=9)
    assert fit(lambda parameters: holder(parameters, 1), ceiling, steps=9) == approx(expected)

    model = torch.nn.Linear(2, 2)
    optimizer = holder(list(model.parameters()), 0.1)
    clipping = attach("monitor", model, optimizer)
    for step in range(3):
        model(torch.randn(2)).square().sum().backward()
        optimizer.step()
        if step == 0:
            snapshot, then = clipping.snapshot(), copy.deepcopy(states_of(optimizer))
    clipping.restore(snapshot)
    torch.testing.assert_close(states_of(optimizer), then, rtol=0, atol=0)


def states_of(holder):
    return [each.state_dict()["state"] for each in holder.both]
