"""Other causes of each mistake than the manual's, also in mid-run, and what follows a warning."""

import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from allennlp_clip import ConfigurationError, GradientClipper, Pipeline, attach, report
from allennlp_clip.callbacks.checks.rates import RateVanished
from allennlp_clip.gradients.tensors.compat import TORCH
from tests.support.checks import failed_checks
from tests.support.logs import steps
from tests.support.tensors import EVERY_TYPE


class Loop:
    def __init__(self, block="monitor", folder=None, dtype=torch.float32, rate=1e-3):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)).to(dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate)
        self.clipping = attach(block, self.model, self.optimizer, log_dir=folder)
        self.forward, self.clear, self.before_step = self.model, self.model.zero_grad, lambda: None

    def train(self, count):
        for _ in range(count):
            x = torch.randn(16, 8, dtype=self.model[0].weight.dtype)
            loss = (self.forward(x)[:, 0] - x.sum(1)).square().mean()
            self.clear()
            loss.backward()
            self.clipping.observe(loss)
            self.before_step()
            self.optimizer.step()


def clips_first(loop):
    loop.before_step = lambda: nn.utils.clip_grad_norm_(loop.model.parameters(), 0.37)


def replaces_a_layer(loop):
    loop.model[2] = nn.Linear(64, 1)


def stops_clearing(loop):
    loop.clear = lambda: None


def clears_too_late(loop):
    loop.before_step = lambda: loop.model.zero_grad(set_to_none=True)


def casts_to_bfloat16(loop):
    loop.model.bfloat16()
    loop.optimizer.state.clear()


MID_RUN = {
    clips_first: "clipped_upstream",
    replaces_a_layer: "not_in_optimizer",
    stops_clearing: "gradients_not_cleared",
    clears_too_late: "no_gradient",
    casts_to_bfloat16: "updates_rounded_away",
}


@pytest.mark.parametrize("since", [0, 34, 35])
@pytest.mark.parametrize("mistake", MID_RUN)
def test_a_mistake_is_named_within_twenty_steps(mistake, since):
    loop = Loop(rate=2e-5)
    with failed_checks() as failed:
        loop.train(since)
        mistake(loop)
        loop.train(50)
    assert failed.codes == [MID_RUN[mistake]] and since < failed.first_step <= since + 20


@pytest.mark.parametrize("block", EVERY_TYPE.values(), ids=EVERY_TYPE)
def test_under_every_rule_a_check_changes_nothing(block):
    ends = []
    for ignored in ([], ["gradients_not_cleared"]):
        loop = Loop({**block, "ignore_checks": ignored})
        stops_clearing(loop)
        with failed_checks() as failed:
            loop.train(12)
        assert [*failed.codes, *ignored] == ["gradients_not_cleared"]
        ends.append(loop.model[0].weight)
    assert torch.equal(*ends)


def under_no_grad(model, x):
    with torch.no_grad():
        return model[:2](x)


CUTS = {
    "no_grad": under_no_grad,
    "numpy": lambda model, x: torch.from_numpy(model[:2](x).detach().numpy()),
    "comparison": lambda model, x: (model[0](x) > 0).float(),
    "reentrant": lambda model, x: checkpoint(model[:2], x, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_a_part_that_is_unfrozen_late_and_is_cut_off(cut):
    loop = Loop()
    loop.model[0].requires_grad_(False)
    loop.forward = lambda x: loop.model[2](cut(loop.model, x))
    with failed_checks() as failed:
        loop.train(30)
        loop.model[0].requires_grad_(True)
        loop.train(20)
    assert failed.codes == ["no_gradient"] and failed.first_step > 30
    assert "'0'" in failed.messages[0]


def test_every_parameter_is_frozen():
    loop = Loop()
    loop.model.requires_grad_(False)
    loop.forward = lambda x: loop.model(x).requires_grad_()
    with failed_checks() as failed:
        loop.train(5)
    assert failed.codes == ["no_gradient"] and "All of them are frozen" in failed.messages[0]


def test_a_layer_that_is_unfrozen_and_not_given_to_the_optimizer():
    loop = Loop()
    loop.clipping.close()
    loop.model[0].requires_grad_(False)
    loop.optimizer = torch.optim.SGD(loop.model[2].parameters(), 0.01)
    loop.clipping = attach("monitor", loop.model, loop.optimizer)
    with failed_checks() as failed:
        loop.train(30)
        loop.model.requires_grad_(True)
        loop.train(20)
    assert failed.codes == ["not_in_optimizer"] and "'0.weight', '0.bias'" in failed.messages[0]
    assert "576 weights" in failed.messages[0]


@pytest.mark.skipif(TORCH < (2, 3), reason="needs a scaler on the CPU")
@pytest.mark.parametrize("unscales, words", [(False, "loss scale of 256"), (True, "norm of 0.5 ")])
def test_the_warning_says_whether_the_gradients_were_still_scaled(unscales, words):
    torch.manual_seed(0)
    model, scaler = nn.Linear(8, 1), torch.amp.GradScaler("cpu", 256)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    attach("monitor", model, optimizer, scaler)
    with failed_checks() as failed:
        for x in torch.randn(20, 4, 8):
            optimizer.zero_grad()
            scaler.scale((model(x) - 3).square().mean()).backward()
            if unscales:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
    (message,) = failed.messages
    assert words in message and ("loss scale" in message) != unscales


def test_a_rate_that_had_vanished_before_a_resume():
    first, second = Loop(), Loop()
    first.train(5)
    first.optimizer.param_groups[0]["lr"] = 0.0
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    with failed_checks() as failed:
        second.train(20)
    assert failed.codes == ["rate_vanished"]


def test_the_log_has_the_code_and_the_report_puts_it_first(tmp_path):
    loop = Loop(folder=tmp_path, rate=0.01)
    replaces_a_layer(loop)
    loop.train(200)
    loop.clipping.close()
    assert [line["checks"] for line in steps(tmp_path) if "checks" in line] == [
        ["not_in_optimizer"]
    ]
    found = report(tmp_path)
    assert found.findings[0]["code"] == "not_in_optimizer" and found.verdict["word"] == "mistake"
    assert "'2.weight'" in found.verdict["text"] and "add_param_group" in found.recommendation.text


@pytest.mark.parametrize("given", [["no_such_check"], "no_gradient", [3]])
def test_an_unknown_code_is_refused(given):
    with pytest.raises(ConfigurationError, match=r"ignore_checks.*no_gradient"):
        GradientClipper.from_config({"type": "auto", "ignore_checks": given})


def test_a_pipeline_that_only_clips_has_checks_too():
    model, pipeline = nn.Linear(2, 1), Pipeline("monitor")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with failed_checks() as failed:
        for x in torch.randn(5, 2):
            model(x).sum().backward()
            pipeline.clip(model, optimizer)
            optimizer.step()
    assert failed.codes == ["gradients_not_cleared"]


def test_an_error_in_a_check_does_not_cost_the_run(monkeypatch):
    monkeypatch.setattr(logging.getLogger("allennlp_clip.callbacks.checks.runner"), "handlers", [])
    monkeypatch.setattr(RateVanished, "find", lambda *_: 1 / 0)
    loop = Loop()
    loop.train(5)
    assert loop.clipping.clipper.completed_steps == 5


def test_the_first_step_says_what_is_trained(capsys, caplog):
    line = "Training 65 of 641 weights, in bfloat16, under AdamW and monitor(), on 1 rank."
    for level in (logging.WARNING, logging.INFO):
        caplog.set_level(level)
        loop = Loop(dtype=torch.bfloat16)
        loop.model[0].requires_grad_(False)
        loop.train(3)
    assert capsys.readouterr().err.count(line) == caplog.messages.count(line) == 1
