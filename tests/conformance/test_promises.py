"""The five promises, on every adapter. The oracles are float64, and the same run without us."""

import copy
import gc
import math
import random
import shutil
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

from allennlp_clip import ConfigurationError, GradientClipper, NonFiniteGradientError, attach
from tests.conformance.adapters import every_adapter, needs
from tests.conformance.plan import Model, Plan, assert_same, our_warnings, sgd
from tests.support import oracle
from tests.support.logs import column, steps
from tests.support.oracle import BLOCKS

DATA, SOUND = oracle.rows(nan=2), oracle.rows()


def rules(adapter):
    return ["value"] if "whole steps" in adapter.lacks else list(BLOCKS)


def scalings(adapter):
    return [False] if "scaler" in adapter.lacks else [False, True]


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01)


def a_spike_and_a_nan_across_a_resume(adapter, folder):
    for rule in rules(adapter):
        for scaled in scalings(adapter):
            plan = Plan(BLOCKS[rule], DATA, folder / f"{rule}{scaled}", scaled, save_at=3)
            whole = adapter.train(plan)
            oracle.assert_matches(rule, DATA, whole.weights, steps(plan.folder))
            first = (plan.folder / "gradient_clipping.jsonl").read_text().splitlines()

            with our_warnings() as warnings:
                assert_same(adapter.train(replace(plan, resume=True)), whole)
            oracle.assert_matches(rule, DATA, whole.weights, steps(plan.folder))
            assert all("is skipped" in each for each in warnings), warnings
            aside = plan.folder / "gradient_clipping_abandoned_1.jsonl"
            assert aside.read_text().splitlines() == first[3:]


class Restless(torch.optim.SGD):
    """It counts its steps, with or without gradients."""

    def step(self, closure=None):
        loss = super().step(closure)
        Restless.steps += 1
        return loss


@needs("whole steps")
def a_step_that_a_rule_skips_never_reaches_the_optimizer(adapter, folder):
    for scaled in scalings(adapter):
        Restless.steps, run = 0, folder / str(scaled)
        restless = partial(Restless, lr=oracle.LR)
        adapter.train(Plan(BLOCKS["skip"], SOUND, run, scaled, new_optimizer=restless))
        assert Restless.steps == column(run, "skipped").count(False) == 5


OWN_LIMITS = {
    "lightning": {"gradient_clip_val": 1.0},
    "allennlp": {"grad_clipping": 1.0},
    "huggingface": {},
    "deepspeed": {},
}


@needs("a limit of its own")
def watching_leaves_the_frameworks_limit_on(adapter, folder):
    train = partial(adapter.train, **OWN_LIMITS[adapter.name])
    watched = train(Plan("monitor", SOUND, folder))
    assert_same(watched, train(Plan(None, SOUND, folder / "stock")))
    unlimited = adapter.train(Plan(None, SOUND, folder / "unlimited", own_limit=False))
    assert not torch.equal(watched.weights[0], unlimited.weights[0])
    assert max(column(folder, "norm")) > 50
    with_nan = train(Plan("monitor", DATA, folder / "nan", scaled=True))
    assert all(weights.isfinite().all() for weights in with_nan.weights)


def watching_is_harmless(adapter, folder):
    new_optimizer = sgd if "whole steps" in adapter.lacks else adam
    for scaled in [False] if "stock scaler" in adapter.lacks else scalings(adapter):
        settings = {"new_optimizer": new_optimizer, "gamma": 0.9, "save_at": 3}
        ours = Plan("monitor", SOUND, folder / f"ours{scaled}", scaled, **settings)
        stock = replace(ours, block=None, folder=folder / f"stock{scaled}")
        stock.folder.mkdir()
        with our_warnings() as warnings:
            watched = adapter.train(ours)
        assert not warnings
        assert_same(watched, adapter.train(stock))
        assert_same(watched, adapter.train(replace(ours, block=None, resume=True)))
        assert_same(watched, adapter.train(replace(stock, block="monitor", resume=True)))


class Overflowing(Model):
    """Where a row's weight is 2, the loss is finite and its gradient is not."""

    def forward(self, x, weight, labels=None):
        loss = super().forward(x, weight)
        if (weight == 2).any():
            loss.register_hook(lambda gradient: gradient * math.inf)
        return loss


@needs("scaler")
def only_an_overflow_lowers_the_loss_scale(adapter, folder):
    x, weight = oracle.rows(steps=8, spike=None)
    weight[1, -1], weight[2, -1], weight[3], weight[5, -1] = math.nan, math.inf, 0, 2
    trained = adapter.train(Plan("monitor", (x, weight), folder, True, new_model=Overflowing))
    assert column(folder, "skipped") == [False, True, True, True, False, True, False, False]
    assert column(folder, "loss_scale") == [64] * 6 + [32] * 2
    sound = [each[[0, 4, 6, 7]] for each in (x, weight)]
    assert_same(trained, adapter.train(Plan("monitor", sound, folder / "sound", True)))


def a_log_that_cannot_be_written_stops_nothing(adapter, folder):
    (folder / "gradient_clipping.jsonl").mkdir()
    trained = adapter.train(Plan(BLOCKS["value"], DATA, folder))
    oracle.assert_matches("value", DATA, trained.weights, None)


@needs("whole steps")
def a_batch_without_labels_costs_no_step(adapter, folder):
    data = oracle.rows()
    data[1][1:5, :2] = 0
    with our_warnings() as warnings:
        trained = adapter.train(Plan({**BLOCKS["norm"], "on_nonfinite": "error"}, data, folder))
    oracle.assert_matches("norm", data, trained.weights, steps(folder))
    assert [line.get("nonfinite_batches", 0) for line in steps(folder)] == [0, 1, 1, 1, 1, 0]
    assert len(warnings) == 1


def batch_norm_goes_back_to_the_last_sound_step(adapter, folder):
    data = oracle.rows(nan=6)
    trained = adapter.train(Plan(BLOCKS["value"], data, folder / "nan"))
    sound = adapter.train(Plan(None, [each[:5] for each in data], folder / "sound"))
    assert torch.equal(trained.model.norm.running_mean, sound.model.norm.running_mean)
    assert torch.equal(trained.model.norm.running_var, sound.model.norm.running_var)


@needs("parameters that can be copied")
def a_copy_of_the_model_is_on_its_own(adapter, folder):
    class Copying(Model):
        def forward(self, x, weight, labels=None):
            twin = Model().to(x.device)
            twin.first, twin.second = copy.deepcopy([self.first, self.second])
            twin(x, weight).backward()
            sgd(twin.parameters()).step()
            return super().forward(x, weight)

    with our_warnings() as warnings:
        trained = adapter.train(Plan(BLOCKS["value"], SOUND, folder, new_model=Copying))
    oracle.assert_matches("value", SOUND, trained.weights, steps(folder))
    assert not warnings


def a_second_run_inherits_nothing_and_erases_nothing(adapter, folder):
    clipper = GradientClipper.from_config({"type": "autoclip", "scope": "parameter"})
    first = adapter.train(Plan(clipper, SOUND, folder))
    log = (folder / "gradient_clipping.jsonl").read_text()
    assert_same(first, adapter.train(Plan(clipper, SOUND, folder)))
    assert column(folder, "step") == [1, 2, 3, 4, 5, 6]
    assert (folder / "gradient_clipping_earlier_run_1.jsonl").read_text() == log


def a_resumed_run_takes_no_steps_from_one_that_has_logged_there_since(adapter, folder):
    first = Plan(BLOCKS["value"], SOUND, folder, save_at=3)
    adapter.train(first)
    expected, kept = steps(folder), shutil.copytree(folder, folder.with_name("kept"))
    adapter.train(Plan("monitor", [each.flip(0) for each in SOUND], folder))
    others = (folder / "gradient_clipping.jsonl").read_text()
    shutil.copytree(kept, folder, ignore=shutil.ignore_patterns("*.jsonl"), dirs_exist_ok=True)
    adapter.train(replace(first, resume=True))
    assert column(folder, "norm") == [line["norm"] for line in expected]
    assert (folder / "gradient_clipping_earlier_run_2.jsonl").read_text() == others


@needs("two optimizers")
def each_optimizer_of_a_resumed_run_starts_from_its_own_norms(adapter, folder):
    first = Plan("monitor", oracle.rows(spike=None), folder, two_optimizers=True, save_at=3)
    adapter.train(first)
    adapter.train(replace(first, block={"type": "autoclip", "percentile": 0}, resume=True))
    for own in (folder, folder / "optimizer_1"):
        assert column(own, "threshold")[3] == min(column(own, "norm")[:4])


@needs("whole steps")
def a_second_attach_is_refused(adapter, folder):
    def attached(parameters):
        optimizer = sgd(parameters)
        attach("monitor", parameters, optimizer)
        return optimizer

    with pytest.raises(ConfigurationError, match="already"):
        adapter.train(Plan("monitor", SOUND, folder, new_optimizer=attached))


@needs("two optimizers")
def two_optimizers_have_two_histories(adapter, folder):
    clipper = GradientClipper.from_config(BLOCKS["autoclip"])
    trained = adapter.train(Plan(clipper, DATA, folder, two_optimizers=True))
    oracle.assert_matches("layers", DATA, trained.weights, None)
    assert column(folder, "step") == column(folder / "optimizer_1", "step") == [1, 2, 3, 4, 5, 6]


def a_run_goes_on_after_an_error_that_was_caught(adapter, folder):
    plan = Plan({**BLOCKS["value"], "on_nonfinite": "error"}, oracle.rows(nan=5), folder, save_at=3)
    with pytest.raises(NonFiniteGradientError, match="Step 5"):
        adapter.train(plan)
    assert "Step 5" in (folder / "gradient_clipping_error.txt").read_text()
    trained = adapter.train(replace(plan, data=SOUND, resume=True))
    oracle.assert_matches("value", SOUND, trained.weights, steps(folder))
    assert not (folder / "gradient_clipping_error.txt").exists()


@needs("backward passes of its own")
def steps_that_get_past_us_are_noticed(adapter, folder):
    class SteppedElsewhere(Model):
        """Before its first batch, it trains for a while with an optimizer of its own."""

        steps_left = 5

        def forward(self, x, weight, labels=None):
            while self.steps_left:
                self.steps_left -= 1
                super().forward(x, weight).backward()
                sgd(self.parameters()).step()
            return super().forward(x, weight)

    with our_warnings() as warnings:
        adapter.train(Plan("monitor", SOUND, folder, new_model=SteppedElsewhere))
    assert len(warnings) == 1 and "nothing is being clipped" in warnings[0]


def what_is_closed_is_stock_again_and_can_be_freed(adapter, folder):
    trained = adapter.train(Plan("monitor", SOUND, folder, scaled=scalings(adapter)[-1]))
    assert not any(p._backward_hooks for p in trained.model.parameters())
    assert not {"state_dict", "_allennlp_clip_gate"} & set(
        getattr(trained.optimizer, "__dict__", ())
    )
    assert not list(folder.glob("*.lock"))
    if adapter.name in ("plain", "fabric", "lightning"):  # The others keep models for themselves.
        pipeline, model = trained.pipeline, weakref.ref(trained.model.first.weight)
        del trained
        gc.collect()
        assert model() is None and pipeline.clipper.completed_steps == 6


def any_sequence_of_events_matches_float64(adapter, folder):
    chance = random.Random(adapter.name)
    for trial in range(4):
        data, rule = oracle.rows(steps=10, spike=None), chance.choice(rules(adapter))
        events = ["spike", "nan", "", ""] + ["no labels"] * ("whole steps" not in adapter.lacks)
        for weights in data[1][3:]:  # A spike that sets the threshold would make chaos.
            event = chance.choice(events)
            weights[-1] = {"spike": 400, "nan": float("nan")}.get(event, 1)
            weights[:2] = event != "no labels"
        scaled, save_at = chance.choice(scalings(adapter)), chance.randrange(1, 10)
        plan = Plan(BLOCKS[rule], data, folder / str(trial), scaled, save_at=save_at)
        for resume in [False] + [True] * chance.randrange(3):
            trained = adapter.train(replace(plan, resume=resume))
        oracle.assert_matches(rule, data, trained.weights, steps(plan.folder), 1e-4)


test_promises = every_adapter(
    [
        a_spike_and_a_nan_across_a_resume,
        a_step_that_a_rule_skips_never_reaches_the_optimizer,
        watching_is_harmless,
        watching_leaves_the_frameworks_limit_on,
        only_an_overflow_lowers_the_loss_scale,
        a_log_that_cannot_be_written_stops_nothing,
        a_batch_without_labels_costs_no_step,
        batch_norm_goes_back_to_the_last_sound_step,
        a_copy_of_the_model_is_on_its_own,
        a_second_run_inherits_nothing_and_erases_nothing,
        a_resumed_run_takes_no_steps_from_one_that_has_logged_there_since,
        each_optimizer_of_a_resumed_run_starts_from_its_own_norms,
        a_second_attach_is_refused,
        two_optimizers_have_two_histories,
        a_run_goes_on_after_an_error_that_was_caught,
        steps_that_get_past_us_are_noticed,
        what_is_closed_is_stock_again_and_can_be_freed,
        any_sequence_of_events_matches_float64,
    ]
)
