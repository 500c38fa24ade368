"""`auto` lets a rate stand until the run is worse for it. The oracle is a run with no probation."""

import copy
import gc
import itertools

import pytest
import torch
from pytest import approx
from torch import nn

from allennlp_clip import attach
from allennlp_clip.callbacks.guard import snapshots
from allennlp_clip.storage.snapshots.snapshot import Snapshot
from tests.support.processes import assert_same_on_all_ranks, on_ranks

OFF = {"type": "auto", "max_update": None}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 1))


class Run:
    """Fits a line whose slopes are `reach`, from seeded batches."""

    def __init__(self, block, rate, model=None, reach=0.3, observes=True):
        self.model, self.reach, self.observes = model or network(), reach, observes
        self.optimizer = torch.optim.Adam(self.model.parameters(), rate)
        self.clipping = attach(block, self.model, self.optimizer)
        self.losses, self.results = [], []

    def train(self, steps, change=lambda loss: loss):
        for _ in range(steps):
            seed = torch.Generator().manual_seed(self.clipping.clipper.completed_steps)
            x = torch.randn(64, 8, generator=seed)
            loss = change((self.model(x)[:, 0] - self.reach * x.sum(1)).square().mean())
            self.optimizer.zero_grad()
            loss.backward()
            self.clipping.observe(loss if self.observes else None)
            self.optimizer.step()
            self.losses.append(loss.item())
            self.results.append(self.clipping.last_result)
        return self

    @property
    def factors(self):
        return [result.learning_rate_factor for result in self.results]

    def until_it_goes_back(self):
        while not (self.results and self.results[-1].rollback):
            assert len(self.train(1).results) < 30
        return self


def count_snapshots():
    gc.collect()
    return sum(type(each) is Snapshot for each in gc.get_objects())


def test_it_goes_back_to_the_first_weights_and_buffers_with_a_fresh_optimizer():
    run = Run("auto", 3).until_it_goes_back()
    assert run.results[-1].rollback.to_step == 0 and not run.optimizer.state
    untrained = Run(OFF, 0).train(1).model  # Its batch norm has seen the first batch.
    for name, first in untrained.state_dict().items():
        assert torch.equal(run.model.state_dict()[name], first)


@pytest.mark.parametrize("action", ["warn", "stop", "rollback", "ignore"])
@pytest.mark.parametrize("rate", [1, 100, 1e15])
def test_a_ruinous_rate_ends_as_well_as_a_good_one(action, rate):
    run = Run({"type": "auto", "on_divergence": action}, rate).train(150)
    assert sum(run.losses[-20:]) < 2 * sum(Run(OFF, 0.01).train(150).losses[-20:])
    assert len(set(run.factors[-30:])) == 1


def test_a_warm_up_goes_back_only_to_where_its_steps_became_long():
    run = Run("auto", 0)
    for step in range(200):
        run.optimizer.param_groups[0]["lr"] = min(1e-5 * 1.15**step, 30)
        run.train(1)
    (rollback,) = filter(None, (result.rollback for result in run.results))
    assert rollback.to_step > 40 and max(run.losses[-10:]) < run.losses[0] / 5


@pytest.mark.parametrize("rate", [0.1, 0.3, 1])
def test_long_steps_of_weights_that_have_far_to_go_are_left_exactly_alone(rate, caplog):
    torch.manual_seed(0)
    line = nn.Linear(8, 1)
    runs = [Run(block, rate, copy.deepcopy(line), reach=30).train(120) for block in ("auto", OFF)]
    assert runs[0].results[0].update_ratio > 0.2
    assert runs[0].losses == runs[1].losses and not caplog.messages


def test_the_rate_never_rises_while_the_loss_is_above_its_start():
    torch.manual_seed(0)
    run = Run("auto", 100, nn.Linear(8, 1), reach=10).train(120)
    steps = list(zip(run.factors, run.factors[1:], run.losses))
    assert any(later > factor for factor, later, _ in steps)
    assert all(loss < run.losses[0] for factor, later, loss in steps if later > factor)


def test_a_wide_model_is_not_slowed_to_a_crawl_by_what_its_steps_predict():
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Linear(8, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 1))
    run = Run("auto", 0.1, wide, reach=0.01).until_it_goes_back().train(1)
    assert run.results[-1].update_ratio == approx(0.001, rel=0.1)


@pytest.mark.parametrize("rate, goes_back", [(2e-5, False), (5e-4, True)])
def test_a_large_models_usual_steps_raise_no_suspicion(rate, goes_back):
    """Each step predicts three times the loss, and the first batch happens to be an easy one."""
    weights = nn.Parameter(torch.full((100,), 0.02))
    optimizer = torch.optim.Adam([weights], rate)
    clipping, results = attach("auto", [weights], optimizer), []
    for loss in [1.0, *[1.3] * 15]:
        weights.grad = torch.full_like(weights, 3 / (rate * len(weights)))
        clipping.observe(loss)
        optimizer.step()
        results.append(clipping.last_result)
    assert any(result.rollback for result in results) == goes_back


@pytest.mark.parametrize("later, goes_back", [(2.6, True), (1.6, False)])
def test_a_gain_that_is_lost_within_ten_steps_is_evidence(later, goes_back):
    """A pretrained model can learn during its warm-up, and then collapse to about chance."""
    run = Run("auto", 1)
    for shown in [2.6, 2.2, 1.9, 1.8, 1.8, 1.9, *[later] * 8]:
        run.train(1, lambda loss, shown=shown: loss - loss.detach() + shown)
    assert any(result.rollback for result in run.results) == goes_back


def test_it_is_undone_where_the_old_weights_do_no_better(caplog):
    torch.manual_seed(0)
    run = Run("auto", 0.3, nn.Linear(8, 1), reach=3).train(3)
    run.train(150, change=lambda loss: 100 * loss + 1e4)
    moves = [result.rollback.steps_lost for result in run.results if result.rollback]
    assert len(moves) == 2 and sum(moves) == 0
    assert set(run.factors[20:]) == {1} and "is undone" in caplog.text


def test_an_adversary_in_the_same_module_does_not_go_back():
    both = nn.ModuleDict({"own": network(), "other": nn.Linear(2, 2)})
    run = Run(OFF, 3, both["own"])
    run.clipping.close()
    run.clipping = attach("auto", both, run.optimizer)
    run.train(1)
    nn.init.ones_(both["other"].weight)
    run.until_it_goes_back()
    assert both["other"].weight.tolist() == [[1, 1], [1, 1]]


def test_a_loss_that_starts_at_zero_and_rises_by_design_is_no_evidence():
    steps = itertools.count()
    run = Run("auto", 1e-3).train(60, lambda loss: loss - loss.detach() + 1e-4 * next(steps))
    assert set(run.factors) == {1}


def test_without_a_loss_it_says_what_it_lacks_and_does_nothing(caplog):
    assert set(Run("auto", 3, observes=False).train(40).factors) == {1}
    assert sum("observe(loss)" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("rate, held", [(5e-5, [0, 0]), (0.003, [1, 0])])
def test_the_copy_of_a_healthy_run_is_soon_freed_or_never_made(rate, held):
    before, run = count_snapshots(), Run("auto", rate)
    found = [run.train(steps) and count_snapshots() - before for steps in (1, 11)]
    assert found == held


def test_weights_that_are_too_large_to_copy_keep_going_at_a_lower_rate(monkeypatch, caplog):
    monkeypatch.setattr(snapshots, "_free_memory", lambda: 100)
    run = Run("auto", 3).train(40)
    assert run.factors[-1] < 0.2 and not any(result.rollback for result in run.results)
    assert "could not be copied" in caplog.text


@pytest.mark.parametrize("saved_at", [5, 12, 20, 33, 118])
def test_a_resume_at_any_stage_has_the_same_rate(saved_at, caplog):
    whole, first = Run("auto", 3).train(130), Run("auto", 3).train(saved_at)
    second = Run("auto", 3)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.train(130 - saved_at)
    if saved_at < 10:  # The first weights are in no checkpoint, so only the first cut is the same.
        assert second.factors[:10] == approx(whole.factors[saved_at : saved_at + 10])
        assert "it was resumed from a checkpoint" in caplog.text
    else:
        assert (second.factors, second.losses) == (
            whole.factors[saved_at:],
            whole.losses[saved_at:],
        )


def on_each_rank(rank):
    def own_loss(loss):
        return (1 + 9 * rank) * loss

    together = Run("auto", 3, nn.parallel.DistributedDataParallel(network())).train(40, own_loss)
    assert together.factors[-1] < 0.2
    assert_same_on_all_ranks((together.factors, together.model.module[0].weight.tolist()))

    unknown = Run("auto", 3).train(40, own_loss)
    ddp = nn.parallel.DistributedDataParallel(network())
    drifting = Run("auto", 3, ddp)
    drifting.model = ddp.module
    assert {*unknown.factors, *drifting.train(40, own_loss).factors} == {1}


@pytest.mark.slow
def test_ranks_go_back_together_or_not_at_all(tmp_path):
    on_ranks(on_each_rank, tmp_path)
