import json

import pytest

import allennlp_clip
from tests.support.docs import fenced, shell, words
from tests.support.logs import ROOT

pytestmark = pytest.mark.slow


def validation_losses(run):
    state = json.loads(next(run.glob("checkpoint-*/trainer_state.json")).read_text())
    return [each["eval_loss"] for each in state["log_history"] if "eval_loss" in each]


def test_the_walk_through(tmp_path):
    pytest.importorskip("peft")
    try:
        pytest.importorskip("transformers").AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("the model cannot be downloaded")
    page = ROOT / "docs" / "lora.md"
    done = [shell(script, tmp_path) for script in fenced("sh", page)]
    assert [each.returncode for each in done] == [0, 0, 0], [each.stderr[-2000:] for each in done]
    for shown, each in zip(fenced("text", page), done[1:]):
        assert words(shown) in words(each.stdout)

    high, fixed = (validation_losses(tmp_path / "runs" / name) for name in ("high", "fixed"))
    assert high[-1] > high[0] + 1 and fixed[-1] < fixed[0] - 0.2
    advice = allennlp_clip.report(tmp_path / "runs" / "high").recommendation
    assert 0.002 < advice.learning_rate < 0.012
