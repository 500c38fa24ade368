"""What the release `cb47054` wrote in each framework still resumes, and is still reported."""

import json
import shutil
from importlib.util import find_spec

import pytest
import torch
from pytest import approx

from tests.support import oracle, released
from tests.support.logs import ROOT, clip_report, column, steps
from tests.support.processes import on_ranks

FORMAT_2 = ROOT / "tests" / "fixtures" / "format_2"
FIGURES = ("type", "steps", "clipped_steps", "clip_rate", "skipped_steps", "threshold", "norm")


def copied(name, tmp_path, *packages):
    for package in packages:
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    return shutil.copytree(FORMAT_2 / name, tmp_path / name)


def assert_resumes(program, folder):
    weights = program(folder, resume=True)
    oracle.assert_matches(released.RULE, released.DATA, weights, steps(folder))


@pytest.mark.parametrize(
    "name, packages", [("plain", []), ("lightning", ["lightning"]), ("huggingface", ["accelerate"])]
)
def test_a_checkpoint_resumes_to_the_same_weights(tmp_path, caplog, name, packages):
    assert_resumes(getattr(released, name), copied(name, tmp_path, *packages))
    assert "history" not in caplog.text


def resume_deepspeed(rank, folder):
    assert_resumes(released.deepspeed, folder)


@pytest.mark.slow
def test_a_deepspeed_checkpoint_resumes_to_the_same_weights(tmp_path):
    on_ranks(resume_deepspeed, tmp_path, 2, copied("deepspeed", tmp_path, "deepspeed"))


@pytest.mark.slow
def test_an_allennlp_checkpoint_resumes_to_the_same_weights(tmp_path, monkeypatch):
    run = copied("allennlp", tmp_path, "allennlp")
    from tests.support import runs

    expected = column(run, "threshold")
    monkeypatch.chdir(ROOT)
    runs.allennlp("train", FORMAT_2 / "allennlp" / "config.json", "-s", run, "--recover")
    assert column(run, "threshold") == approx(expected, rel=1e-4)
    weights = torch.load(run / "model_state_e2_b0.th")
    for name, want in torch.load(run / "final_weights.th").items():
        assert torch.allclose(weights[name], want, atol=1e-6), name


@pytest.mark.parametrize("folder", sorted(FORMAT_2.iterdir()), ids=lambda path: path.name)
def test_the_report_keeps_its_keys_and_figures(capsys, folder):
    clip_report(folder, "--json")
    now, then = (
        json.loads(capsys.readouterr().out),
        json.loads((folder / "report.json").read_text()),
    )
    assert now["format_version"] == then["format_version"]
    (now,), (then,) = now["runs"], then["runs"]
    assert now.keys() >= then.keys()
    assert now["recommendation"].keys() >= then["recommendation"].keys()
    for key in (*FIGURES, "spikes", "parts", "loss", "outcome"):
        assert now[key] == then[key], key
    texts = [{each["text"] for each in report["suspects"]} for report in (now, then)]
    assert texts[0] <= texts[1] and bool(texts[0]) == (folder.name != "allennlp")  # One mild spike.
