"""The rate in force, across changes and resumes. The oracle is how far Adam moves a weight."""

import re
import subprocess
import sys

import pytest
import torch
from pytest import approx

from allennlp_clip import ConfigurationError, attach, report
from tests.support.logs import ROOT, clip_report, column

CEILING = {"type": "monitor", "max_learning_rate": 0.003}


class Line:
    """A run in plain torch, which can take over from another as from a checkpoint."""

    def __init__(self, block, folder=None, earlier=None):
        torch.manual_seed(0)
        self.model, self.steps = torch.nn.Linear(30, 3), earlier.steps if earlier else 0
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.clipping = attach(block, self.model, self.optimizer, log_dir=folder)
        if earlier:
            self.model.load_state_dict(earlier.model.state_dict())
            self.optimizer.load_state_dict(earlier.optimizer.state_dict())
        self.optimizer.state = Spy(self.optimizer)

    def train(self, rates, weight=1):
        """Returns the rate that the optimizer found on each step."""
        for rate in rates:
            self.steps += 1
            x = torch.randn(16, 31, generator=torch.Generator().manual_seed(self.steps))
            loss = weight * (self.model(x[:, 1:]) - x[:, :3] / 2).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.clipping.observe(loss)
            self.optimizer.param_groups[0]["lr"] = rate
            self.optimizer.step()
            yield self.optimizer.state.rate


class Spy(dict):
    """An optimizer's state, which notes the rate whenever the step looks something up."""

    def __init__(self, optimizer):
        super().__init__(optimizer.state)
        self.optimizer = optimizer

    def __getitem__(self, key):
        self.rate = self.optimizer.param_groups[0]["lr"]
        return self.setdefault(key, {})


def test_the_console_the_log_and_the_report_advise_the_rate_that_was_in_force(tmp_path, caplog):
    first = Line("auto", tmp_path)
    found = list(first.train([1] * 140))
    assert column(tmp_path, "learning_rate_in_force") == approx(found)
    second = Line("auto", None, first)
    first.clipping.close()
    advised = float(re.search(r"ask for a learning rate of (.+)\.$", caplog.messages[-1])[1])
    assert advised == approx(found[-1], rel=0.05) and advised < 0.1
    assert report(tmp_path).recommendation.learning_rate == advised
    assert list(second.train([advised] * 40)) == approx([advised] * 40, rel=0.05)


def test_a_sweep_shows_and_advises_a_rate_that_was_in_force(tmp_path, capsys):
    last = {}
    for rate in (1e-5, 1e-4, 3):
        run = Line("auto", tmp_path / str(rate))
        last[rate] = list(run.train([rate] * 140))[-1]
        run.clipping.close()
    clip_report(*(tmp_path / str(rate) for rate in last))
    text = capsys.readouterr().out
    assert "rate in force" in text and f"Take a learning rate of {last[3]:.2g}," in text
    assert "too." not in text


def test_a_table_of_runs_shows_a_key_that_only_one_of_them_sets(tmp_path, capsys):
    for name, block in [("plain", "auto"), ("off", {"type": "auto", "max_update": None})]:
        list(Line(block, tmp_path / name).train([0.01] * 20))
    clip_report(tmp_path / "plain", tmp_path / "off")
    text = capsys.readouterr().out
    assert re.search(r"max_update.*\nplain +- .*\noff +null ", text)


@pytest.mark.slow
def test_a_loop_that_is_never_closed_gets_the_advice_when_the_program_ends():
    program = "from tests.callbacks.test_rate import Line; list(Line('auto').train([1] * 30))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert done.stderr.count("Next time, ask for a learning rate of") == 1


@pytest.mark.parametrize("block", ["auto", {"type": "auto", "max_update": 0.01}, CEILING])
@pytest.mark.parametrize("gamma", [0.1, 0.5])
def test_a_lowered_rate_follows_every_step_of_a_schedule(block, gamma):
    found = list(Line(block).train([1] * 130 + [gamma] * 3 + [gamma**2] * 3 + [gamma**3]))
    falls = [found[step] / found[step - 1] for step in (130, 133, 136)]
    assert falls == approx([gamma] * 3, rel=0.2) and found[129] < 0.1


def test_a_limit_on_the_update_of_one_group_is_refused():
    groups = [[["bias"], {"type": "auto", "max_update": 0.01}]]
    with pytest.raises(ConfigurationError, match=r"groups\[0\]: 'max_update'.*all parameters"):
        Line({"type": "groups", "groups": groups})


@pytest.mark.parametrize(
    "before, after, expected",
    [("monitor", 0.001, 0.001), (CEILING, 0.001, 0.001), (CEILING, 0.02, 0.003)],
)
def test_a_ceiling_does_not_cut_a_rate_again_that_was_lowered_on_a_resume(before, after, expected):
    first = Line(before)
    list(first.train([0.1] * 5))
    assert list(Line(CEILING, None, first).train([after] * 3)) == approx([expected] * 3)


def test_a_ceiling_keeps_the_steps_of_a_schedule_also_across_a_resume():
    first = Line(CEILING)
    assert list(first.train([0.1, 0.01])) == approx([0.003, 0.0003])
    first.optimizer.param_groups[0]["lr"] = 0.001  # As a scheduler does, before the checkpoint.
    assert list(Line(CEILING, None, first).train([0.001])) == approx([0.00003])


@pytest.mark.parametrize("block", ["auto", {**CEILING, "max_learning_rate": 0.01}])
@pytest.mark.parametrize("when", [0, 30])
def test_one_step_at_a_ruinous_rate_is_forgotten(block, when):
    found = list(Line(block).train([0.003] * when + [3] + [0.003] * 30))
    assert found[when + 1 :] == [0.003] * 30


def test_a_loss_that_is_scaled_up_lowers_nothing():
    run = Line("auto")
    assert {*run.train([0.003] * 50), *run.train([0.003] * 50, 1000)} == {0.003}


def test_auto_says_nothing_of_a_rate_that_a_ceiling_has_lowered_further(caplog):
    assert set(Line({**CEILING, "type": "auto"}).train([1] * 40)) == {0.003}
    assert not caplog.messages


def test_a_lowered_rate_decays_to_the_very_end_of_a_linear_schedule():
    found = list(Line("auto").train([3 * (1 - step / 60) for step in range(60)]))
    assert found[-1] < found[-3] < found[15] / 3
