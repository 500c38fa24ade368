import math

import numpy as np
import pytest
import torch
from pytest import approx

from allennlp_clip import attach
from allennlp_clip.callbacks import rate_control
from tests.support import oracle
from tests.support.tensors import build, named, parameter

AUTO = {"type": "auto"}


def call(clipper, gradient, optimizer_class=torch.optim.SGD, loss=None, weights=1.0, **settings):
    p = parameter(gradient, torch.float64)
    p.data *= weights
    return clipper(named(p), optimizer_class and optimizer_class([p], **settings), loss=loss)


@pytest.mark.parametrize(
    "given, reason, limit",
    [
        ({"lr": 0.01}, None, 10),
        ({"lr": 1}, "step_length", 0.7),
        ({"lr": 1, "weights": 0}, "step_length", 0.7),
        ({"lr": 1, "weights": 20}, "step_length", 0.07 * 20 * 2**0.5),
        ({"lr": 1, "momentum": 0.9}, "step_length", 0.07),
        ({"lr": 1, "momentum": 0.9, "dampening": 0.9}, "step_length", 0.7),
        ({"lr": 0.1, "loss": 2}, "loss", (0.07 * 2 / 0.1) ** 0.5),
        ({"lr": 0.01, "loss": 0.1, "momentum": 0.5}, "loss", (0.07 * 0.1 * 1.5 / 0.01) ** 0.5),
        ({"lr": 1, "loss": 1, "momentum": 0.5}, "loss", (0.07 / 2) ** 0.5),
        ({"lr": 0, "loss": 2}, None, 10),
        *(({"lr": 0.01, "loss": loss}, None, 10) for loss in (-3, 0, 1e-12, 1e-5)),
    ],
)
def test_each_limit_on_a_first_step(given, reason, limit):
    result = call(build(AUTO), [3, 4], **given)
    assert (result.reason, result.threshold) == (reason, approx(limit))
    assert result.norm_after == approx(min(5, limit))


def test_a_loss_that_has_been_negative_is_never_believed_again():
    clipper = build(AUTO)
    assert [call(clipper, [3, 4], lr=0.1, loss=loss).reason for loss in (2, -1, 2)] == [
        "loss",
        None,
        None,
    ]


def test_each_groups_rate_counts():
    fast, slow, adam = parameter([3.0]), parameter([4.0]), parameter([12.0])
    sgd = torch.optim.SGD(
        [{"params": [fast], "lr": 4}, {"params": [slow], "lr": torch.tensor(1.25)}], 1
    )
    build(AUTO)(named(fast, slow, adam), [sgd, torch.optim.Adam([adam], 100)])
    assert math.hypot(4 * fast.grad.item(), 1.25 * slow.grad.item()) == approx(0.7)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_it_ignores_the_scale_of_the_loss(name, scale):
    def train(factor):
        model, clipper, reasons = oracle.Net().double(), build(AUTO), []
        settings = (
            {"lr": 3 / factor, "momentum": 0.5} if name == "SGD" else {"lr": 0.1, "eps": 1e-20}
        )
        optimizer = getattr(torch.optim, name)(model.parameters(), **settings)
        for x, weight in zip(*oracle.rows(steps=25)):
            optimizer.zero_grad()
            loss = factor * model(x, weight).double()
            loss.backward()
            reasons.append(clipper(model, optimizer, loss=loss).reason)
            optimizer.step()
        return torch.cat([p.detach().flatten() for p in model.parameters()]), reasons

    (first, reasons), (second, same) = train(1), train(scale)
    assert torch.allclose(first, second, atol=1e-3) and reasons == same and any(reasons)


@pytest.mark.parametrize("spike_at", [1, 2, 3, 20])
def test_an_early_spike_does_not_stall_adam(spike_at):
    def distance(spike):
        p, clipper = parameter([1.0]), build(AUTO)
        optimizer = torch.optim.Adam([p], 0.01)
        for step in range(1, 101):
            p.grad = torch.tensor([spike if step == spike_at else 1.0])
            clipper([p], optimizer)
            optimizer.step()
        return 1 - p.item()

    assert distance(100.0) > 0.85 * distance(1.0)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize(
    "optimizer_class, settings, least",
    [
        (None, {}, 1),
        (torch.optim.SGD, {"lr": 1e-6}, 1),
        (torch.optim.AdamW, {}, 0.25),
        (torch.optim.Adam, {"weight_decay": 0.1}, 1),
        (torch.optim.RMSprop, {"eps": 1e-3}, 1),
    ],
)
def test_it_follows_a_lasting_change(optimizer_class, settings, least, factor):
    clipper = build(AUTO)
    for norm in [1.0] * 200 + [factor] * 60:
        result = call(clipper, [norm], optimizer_class, **settings)
    assert result.norm_after >= least * factor * 0.999
    assert call(clipper, [50 * factor], optimizer_class, **settings).norm_after <= 2.001 * factor


def test_weights_that_start_at_zero_reach_a_far_target():
    p, clipper = torch.nn.Parameter(torch.zeros(3)), build(AUTO)
    optimizer = torch.optim.SGD([p], 0.2)
    for _ in range(200):
        optimizer.zero_grad()
        loss = (p - 100).square().sum()
        loss.backward()
        clipper([p], optimizer, loss=loss)
        optimizer.step()
    assert p.tolist() == approx([100] * 3, abs=0.01)


@pytest.mark.parametrize(
    "optimizer_class, word", [(None, "no optimizer"), (torch.optim.Rprop, "Rprop")]
)
def test_it_says_once_what_it_falls_back_to(caplog, optimizer_class, word):
    clipper = build(AUTO)
    for _ in range(5):
        call(clipper, [1], optimizer_class)
    (message,) = caplog.messages
    assert word in message and "twice the recent median" in message


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW])
def test_it_resumes_exactly(optimizer_class):
    figures = np.random.RandomState(0).lognormal(0, 1, (80, 3)).tolist()

    def go(clipper, rows):
        return [call(clipper, [g], optimizer_class, loss, 20 * w, lr=0.5) for g, loss, w in rows]

    first, second = build(AUTO), build(AUTO)
    go(first, figures[:21])
    second.load_state_dict(first.state_dict())
    assert go(second, figures[21:]) == go(first, figures[21:])


class Lars:
    """A wrapper, whose steps are not those of the SGD inside."""

    def __init__(self, parameters):
        self.optimizer = torch.optim.SGD(parameters, 5)
        self.param_groups = self.optimizer.param_groups

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad *= 0.001 * p.detach().norm() / p.grad.norm()
        self.optimizer.step()


class AdamInNameOnly(torch.optim.Adam):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data -= 0.001 * p.grad


def timms(name):
    return lambda parameters: getattr(pytest.importorskip("timm.optim"), name)(parameters, lr=1e-3)


@pytest.mark.parametrize(
    "new_optimizer",
    [
        Lars,
        AdamInNameOnly,
        lambda parameters: torch.optim.Adagrad(parameters, initial_accumulator_value=0.1),
        *map(timms, ["Lars", "MADGRAD", "RMSpropTF"]),
    ],
)
def test_a_healthy_run_goes_as_far_under_an_optimizer_that_it_does_not_know(new_optimizer):
    def weights(clipper):
        p = parameter([0.03, 0.04])
        optimizer = new_optimizer([p])
        for _ in range(30):
            p.grad = torch.tensor([0.03, 0.04])
            clipper([p], optimizer, loss=1e-3)
            optimizer.step()
        return p.tolist()

    assert weights(build(AUTO)) == weights(lambda *_, **__: None)


@pytest.mark.parametrize("obstacle", ["no gradient", "too large to copy"])
def test_it_trains_where_the_first_step_cannot_be_reviewed(monkeypatch, obstacle):
    if obstacle == "too large to copy":
        monkeypatch.setattr(rate_control, "_MAX_BYTES_TO_REVIEW", 0)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
    clipping = attach("auto", model, optimizer)
    for step, x in enumerate(torch.randn(200, 32, 64)):
        optimizer.zero_grad()
        loss = (model(x)[:, 0] - x[:, 0]).square().mean()
        (loss * (step > 0 or obstacle != "no gradient")).backward()
        clipping.observe(loss)
        optimizer.step()
        losses.append(loss.item())
    assert sum(losses[-10:]) / 10 < losses[0] / 2


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_trains_exactly_as_with_no_block(caplog, line_search):
    def fit(block):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        optimizer = torch.optim.LBFGS(model.parameters(), 0.8, line_search_fn=line_search)
        if block:
            attach(block, model, optimizer)
        x = torch.linspace(-4, 4, 64)[:, None]

        def closure():
            optimizer.zero_grad()
            loss = (model(x) - x.sin()).square().mean()
            loss.backward()
            return loss

        for _ in range(5):
            optimizer.step(closure)
        return list(model.parameters())

    assert all(map(torch.equal, fit(AUTO), fit(None)))
    assert caplog.text.count("neither clips nor lowers the rate under LBFGS") == 1
