import os
import re
import sys
from statistics import mean
from unittest import mock

import pytest

from tests.support.logs import ROOT

pytest.importorskip("conllu")

from study import __main__ as study
from study import corpus, plan, problems, rates, rates_plan, training
from study.results import Ending, Results

pytestmark = pytest.mark.slow


def conllu(path, sentences):
    lines = []
    for sentence in sentences:
        for number, pair in enumerate(sentence.split(), 1):
            word, tag = pair.split("/")
            lines.append("\t".join([str(number), word, "_", tag, *"______"]))
        lines.append("")
    path.write_text("\n".join(lines) + "\n")


@pytest.fixture
def treebank(tmp_path):
    for name, source in [("x-ud-test", "train"), ("x-ud-dev", "dev")]:
        sentences = (ROOT / "training_config" / "data" / f"{source}.txt").read_text().splitlines()
        conllu(tmp_path / f"{name}.conllu", sentences[:160])
    return tmp_path


def test_ranges_and_empty_nodes_are_not_words(tmp_path):
    rows = [("1-2", "don't", "_"), ("1", "do", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB")]
    lines = ["# text = don't", *("\t".join([i, w, "_", t, *"______"]) for i, w, t in rows)]
    (tmp_path / "a.conllu").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    assert corpus.read(tmp_path / "a.conllu") == [[("do", "AUX"), ("n't", "PART")]]


@pytest.mark.parametrize("content", [b"", b"plain text\n", b"1\tword\n", b"\xff\xfe"])
def test_a_bad_file_is_named(treebank, content):
    (treebank / "x-ud-dev.conllu").write_bytes(content)
    with pytest.raises(corpus.CorpusError, match=r"x-ud-dev\.conllu"):
        corpus.load(treebank)


def test_a_folder_without_data_is_explained(tmp_path):
    with pytest.raises(corpus.CorpusError, match=r"DATA.*no \.conllu files"):
        corpus.load(tmp_path)


@pytest.mark.parametrize("name", sorted({w.problem for w in plan.WORKLOADS} - {"FineTune"}))
def test_each_problem_learns_through_corrupted_batches(treebank, name):
    problem = problems.load(training.problem_named(name), treebank)
    workload = plan.Workload(name, name, "adamw", 0.01, corrupt_every=10)
    with mock.patch.object(problem, "steps", 40):
        learnt, idle = (
            training.score(treebank, w, {"type": "auto"}, 1)
            for w in (workload, workload._replace(lr=0))
        )
    assert learnt > idle + 3 * plan.MARGINS[problem.unit]


def test_a_sweep_grows_until_its_best_is_not_at_an_end(tmp_path):
    workload, results, limit = plan.WORKLOADS[0], Results(tmp_path / "runs.jsonl", ""), 0.25
    while limit is not None:
        for seed in workload.seeds:
            results.add(workload, plan.fixed(limit), seed, Ending(-abs(limit - 4)))
        limit = results.next_limit(workload)
    assert (results.best_limit(workload), max(results.sweep(workload))) == (4, 8)


def test_the_whole_study_on_a_small_plan_and_its_cache(treebank, monkeypatch):
    workload = plan.Workload("small", "Regression", "sgd", 0.5, first_limit=0.125, seeds=(1, 2))
    monkeypatch.setattr(plan, "WORKLOADS", [workload])
    monkeypatch.setattr(plan, "UNTUNED", {key: plan.UNTUNED[key] for key in ("None", "`auto`")})
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    monkeypatch.setattr(sys, "argv", ["study", str(treebank), "--out", str(treebank / "out")])
    study.main()
    saved = (treebank / "out" / "runs.jsonl").read_text()
    study.main()
    assert (treebank / "out" / "runs.jsonl").read_text() == saved
    unclipped = mean(training.score(treebank, workload, None, seed) for seed in (1, 2))
    assert f"{-unclipped:.3f} ±" in (treebank / "out" / "results.md").read_text("utf-8")


def test_the_study_of_the_rate_on_a_small_plan(treebank, monkeypatch):
    cell = plan.Workload("", "Digits", "adamw", 0, seeds=(10,))
    small = {
        "SWEPT_PROBLEMS": ("Digits",),
        "SWEPT_RATES": (0.01, 10.0),
        "CONTENDERS": {k: rates_plan.CONTENDERS[k] for k in ("Norm limit of 1", "`auto`")},
        "SEARCHED_RATES": (1e-6, 0.01),
        "MULTIPLES": (1,),
        "SEEDS": cell.seeds,
        "CELLS": [cell],
        "FINE_TUNES": [],
    }
    for name, value in small.items():
        monkeypatch.setattr(rates_plan, name, value)
        monkeypatch.setattr(rates, name, value)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    monkeypatch.setattr(sys, "argv", ["study", str(treebank), "--out", str(treebank / "out")])
    rates.main()
    text = (treebank / "out" / "results.md").read_text("utf-8")
    limited, bounded = re.findall(r"Digits \(points\) \| (\S+) \| (\S+) \|", text)[0]
    assert float(bounded) < 5 < float(limited)
    assert "| adamw | no | no | 1 of 1 |" in text
