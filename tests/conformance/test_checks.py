"""The checks, on every adapter."""

from dataclasses import replace

import torch

from tests.conformance.adapters import every_adapter, needs
from tests.conformance.plan import Model, Plan
from tests.support import oracle
from tests.support.checks import failed_checks
from tests.support.logs import steps

DATA = oracle.rows(steps=32, spike=None)


def logged_codes(folder):
    return [code for line in steps(folder) for code in line.get("checks", [])]


def a_sound_run_fails_none(adapter, folder):
    with failed_checks() as failed:
        adapter.train(Plan({"type": "value", "clip_value": 1}, DATA, folder))
    assert not failed.messages and not logged_codes(folder)


@needs("whole steps")
def a_rate_that_vanishes_is_named(adapter, folder):
    with failed_checks() as failed:
        adapter.train(Plan({"type": "value", "clip_value": 1}, DATA, folder, gamma=0.1))
    assert failed.codes == logged_codes(folder) == ["rate_vanished"]


@needs("whole steps")
def a_layer_that_is_not_in_the_optimizer_is_named(adapter, folder):
    plan = Plan("auto", DATA, folder, new_optimizer=lambda all: torch.optim.SGD(all[:2], 0.01))
    adapter.train(plan)
    assert logged_codes(folder) == ["not_in_optimizer"]


class CutOff(Model):
    def forward(self, x, weight, labels=None):
        hook = self.first.register_forward_hook(lambda module, inputs, output: output.detach())
        try:
            return super().forward(x, weight, labels)
        finally:
            hook.remove()


@needs("whole steps", "backward passes of its own")
def a_layer_that_is_cut_off_is_named(adapter, folder):
    adapter.train(Plan("auto", DATA, folder, new_model=CutOff))
    assert logged_codes(folder) == ["no_gradient"]


@needs("whole steps")
def a_resume_at_another_rate_is_named(adapter, folder):
    plan = Plan("auto", DATA, folder, save_at=20, gamma=0.99)
    adapter.train(plan)
    adapter.train(replace(plan, resume=True))
    assert not logged_codes(folder)
    adapter.train(replace(plan, resume=True, new_optimizer=lambda all: torch.optim.SGD(all, 1e-4)))
    assert logged_codes(folder) == ["rate_not_taken"]


test_checks = every_adapter(
    [
        a_sound_run_fails_none,
        a_rate_that_vanishes_is_named,
        a_layer_that_is_not_in_the_optimizer_is_named,
        a_layer_that_is_cut_off_is_named,
        a_resume_at_another_rate_is_named,
    ]
)
