"""Runs that the first release wrote, killed mid-epoch, one step after a checkpoint."""

import json
import shutil
import statistics

import pytest
from pytest import approx

from tests.support import runs
from tests.support.logs import FORMAT_1
from tests.support.tensors import close


@pytest.mark.parametrize("fixture", sorted(FORMAT_1.iterdir()), ids=lambda path: path.name)
def test_each_resumes_as_if_it_had_never_stopped(tmp_path, monkeypatch, caplog, fixture):
    if fixture.name == "amp" and runs.TORCH < (2, 6):
        pytest.skip("needs the current stack")
    run = shutil.copytree(fixture, tmp_path / "run")
    monkeypatch.chdir(runs.ROOT)
    runs.allennlp("train", fixture / "config.json", "-s", run, "--recover")
    expected = [
        json.loads(line) for line in (fixture / "uninterrupted.jsonl").read_text().splitlines()
    ]
    # On a step that it left alone, that release's zclip gave the norm as its threshold.
    for key in ("step", "norm", "clipped", *(() if fixture.name == "zclip" else ["threshold"])):
        assert runs.column(run, key) == close(
            [line[key] for line in expected], 2e-3 if fixture.name == "amp" else 1e-4
        )
    for got, want in zip(runs.steps(run), expected):
        for name, part in want.get("parts", {}).items():
            assert got["parts"][name] == close(part, 1e-4)
    median = statistics.median(line["norm"] for line in expected[6:])
    assert runs.metrics(run)["training_grad_norm_median"] == approx(median, rel=2e-3)
    assert "block has changed" not in (run / "out.log").read_text()
