"""The shipped configs, their data and the demo."""

import json
import runpy
import subprocess
import sys

import pytest
from allennlp.common import Params

from tests.support.processes import run_module
from tests.support.runs import CONFIGS, ROOT, allennlp, column, metrics, needs_torch_2
from tests.support.tensors import EVERY_TYPE


@pytest.mark.parametrize(
    "name",
    [
        *sorted(set(EVERY_TYPE) - {"monitor"}),
        *(pytest.param(n, marks=needs_torch_2) for n in ("amp", "bfloat16")),
    ],
)
def test_each_config_trains(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    allennlp("train", CONFIGS / f"{name}.jsonnet", "-s", "run")
    assert metrics(tmp_path / "run")["validation_accuracy"] > 0.9
    assert any(column(tmp_path / "run", "clipped"))


@needs_torch_2
@pytest.mark.parametrize("more", [{}, {"trainer.use_amp": True, "trainer.amp_dtype": "bfloat16"}])
def test_the_distilbert_config_trains_a_small_local_model(tmp_path, more):
    from transformers import DistilBertConfig, DistilBertModel, DistilBertTokenizerFast

    words = {word.split("/")[0] for word in (CONFIGS / "data" / "train.txt").read_text().split()}
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    DistilBertTokenizerFast(str(tmp_path / "vocab.txt")).save_pretrained(tmp_path / "bert")
    small = DistilBertConfig(vocab_size=len(vocabulary), n_layers=1, hidden_dim=8)
    DistilBertModel(small).save_pretrained(tmp_path / "bert")

    text = json.dumps(Params.from_file(CONFIGS / "distilbert.jsonnet").as_dict(quiet=True))
    local = text.replace("distilbert/distilbert-base-uncased", str(tmp_path / "bert"))
    (tmp_path / "config.json").write_text(local)
    allennlp("train", tmp_path / "config.json", "-s", tmp_path / "run", "-o", json.dumps(more))
    assert metrics(tmp_path / "run")["validation_accuracy"] > 0.5
    assert any(column(tmp_path / "run", "clipped"))


def test_the_data_is_what_its_script_generates():
    for path, text in runpy.run_path(str(CONFIGS / "make_data.py"))["files"]().items():
        assert path.read_text() == text


def test_the_demo(tmp_path, monkeypatch, capsys):
    def run_forked(command, **options):
        done = run_module("allennlp", command[command.index("allennlp") + 1 :])
        if options.get("stderr") == subprocess.STDOUT:
            done.stdout += done.stderr
        else:
            print(done.stdout)
        return done

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["demo.py"])
    monkeypatch.setattr(subprocess, "run", run_forked)
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Diverged" in printed and "Recommendation" in printed
    for rule in ("autoclip", "auto", "adam-auto"):
        assert metrics(tmp_path / "runs" / "demo" / rule)["validation_accuracy"] > 0.9
    assert (tmp_path / "runs" / "demo" / "report.png").exists()
