"""A run that saves itself, on every adapter. The oracle is the same run with no fault."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import allennlp_clip
from allennlp_clip import DivergenceError
from tests.conformance.adapters import every_adapter, needs
from tests.conformance.plan import DEVICE, Model, Plan, assert_same, our_warnings
from tests.conformance.test_promises import scalings
from tests.support import oracle
from tests.support.logs import column, steps

STEPS, FAULT = 260, 150
ROLLBACK = {"type": "monitor", "on_divergence": "rollback"}
GARBAGE, NAN_WEIGHT, HIGH_RATE = 2, 3, 4


def data(fault=None, length=1):
    """The weight of a step's rows names its fault, so that a resume meets it at the same place."""
    x, weight = oracle.rows(STEPS, spike=None)
    weight[FAULT : FAULT + length] = fault or 1
    return x, weight


class Faulty(Model):
    optimizer = None

    def forward(self, x, weight, labels=None):
        fault = int(weight[0])
        if fault == NAN_WEIGHT:
            self.first.weight.data[0, 0] = math.nan
            for master in Faulty.optimizer.param_groups[0]["params"]:
                master.data.view(-1)[:1] = math.nan
        if fault == HIGH_RATE:
            Faulty.optimizer.param_groups[0]["lr"] = 3.0
        with torch.autocast(DEVICE, enabled=False):
            self.norm(x)
            noise = (1000 * x[:, 1]).sin() / 4
            target = x[:, 0] + noise if fault != GARBAGE else 3 - 2 * x[:, 0]
            return (self.second(self.first(x).tanh())[:, 0] - target).square().mean()


def adam(parameters):
    Faulty.optimizer = torch.optim.Adam(parameters, 0.01)
    return Faulty.optimizer


def plan(block, rows, folder, **more):
    return Plan(block, rows, folder, new_model=Faulty, new_optimizer=adam, **more)


def loss_of(trained):
    model = Faulty().eval()
    for parameter, weights in zip(model.parameters(), trained.weights):
        parameter.data = weights
    return model(data()[0].view(-1, 3), torch.ones(1)).item()


FAULTS = {
    "nan": data(NAN_WEIGHT),
    "garbage": data(GARBAGE, 48),
    "rate": data(HIGH_RATE),
}


@needs("whole steps")
def a_healthy_run_is_left_exactly_as_it_was(adapter, folder):
    with our_warnings() as warnings:
        guarded = adapter.train(plan(ROLLBACK, data(), folder))
    assert_same(guarded, adapter.train(plan(None, data(), folder)))
    assert not warnings


@needs("whole steps")
def each_fault_is_rolled_back(adapter, folder):
    clean = loss_of(adapter.train(plan(None, data(), folder)))
    for name, rows in FAULTS.items():
        run = folder / name
        trained = adapter.train(
            plan(ROLLBACK, rows, run, scaled=name == "nan" and scalings(adapter)[-1])
        )
        assert loss_of(trained) < clean + 0.04, name
        assert trained.model.norm.running_mean.isfinite().all()
        assert column(run, "step") == list(range(1, STEPS + 1))
        event = [line["rollback"] for line in steps(run) if "rollback" in line][-1]
        assert FAULT - 70 < event["to_step"] <= FAULT
        assert column(run, "learning_rate")[-1] == (3 if name == "rate" else 0.01)
        report = allennlp_clip.report(run)
        assert report.outcome == "finished" and [each["to_step"] for each in report.rollbacks] == [
            event["to_step"]
        ]


@needs("whole steps")
def a_resume_after_a_roll_back_keeps_the_rate_held(adapter, folder):
    first = plan(ROLLBACK, FAULTS["rate"], folder, save_at=200)
    assert_same(adapter.train(first), adapter.train(replace(first, resume=True)))


@needs("whole steps")
def a_warning_changes_nothing_and_a_stop_is_in_time(adapter, folder):
    rows = data(GARBAGE, STEPS)
    rows[1][FAULT:, 2:] = 1  # Half of each step, so that the loss can never come down again.
    with our_warnings() as warnings:
        warned = adapter.train(plan("monitor", rows, folder / "warned"))
    assert_same(warned, adapter.train(plan(None, rows, folder)))
    assert len(warnings) == 1 and f"diverged since step {FAULT + 1}" in warnings[0]

    with pytest.raises(DivergenceError, match=f"since step {FAULT + 1}") as stopped:
        adapter.train(plan({**ROLLBACK, "on_divergence": "stop"}, rows, folder, save_at=100))
    assert FAULT < column(folder, "step")[-1] <= FAULT + 60
    assert allennlp_clip.report(folder).outcome == "diverged"
    if adapter.name in ("lightning", "huggingface", "deepspeed", "allennlp"):
        assert Path(stopped.value.checkpoint).exists()
        assert stopped.value.checkpoint in str(stopped.value)


@needs("two optimizers")
def all_of_a_models_optimizers_go_back_together(adapter, folder):
    clean = loss_of(adapter.train(plan(None, data(), folder, two_optimizers=True)))
    for name in ("nan", "garbage"):
        trained = adapter.train(plan(ROLLBACK, FAULTS[name], folder / name, two_optimizers=True))
        assert loss_of(trained) < clean + 0.02


test_divergence = every_adapter(
    [
        a_healthy_run_is_left_exactly_as_it_was,
        each_fault_is_rolled_back,
        a_resume_after_a_roll_back_keeps_the_rate_held,
        a_warning_changes_nothing_and_a_stop_is_in_time,
        all_of_a_models_optimizers_go_back_together,
    ]
)
