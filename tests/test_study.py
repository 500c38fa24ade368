import json
import sys

import pytest

from study import __main__ as study
from study import corpus, plan, tagger
from study.results import Results
from tests.support.runs import CONFIGS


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
        sentences = (CONFIGS / "data" / f"{source}.txt").read_text().splitlines()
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


def test_mislabelled_batches_are_trained_on_and_clipped(treebank):
    workload = plan.Workload("faulty", "sgd", 1, mislabel_every=25, zero_every=7)
    clipped, unclipped = (
        tagger.accuracy(tagger.Job(treebank, workload, block, 1))
        for block in ({"type": "norm", "max_norm": 1}, None)
    )
    assert clipped > 50 > unclipped


def test_the_choice_uses_only_the_choosing_seeds():
    results, (first, second) = Results(), list(plan.CANDIDATES)[:2]
    for workload in plan.WORKLOADS:
        for block in plan.choosing_blocks(workload) + plan.reporting_blocks(workload, second):
            for seed in plan.CHOOSING_SEEDS:
                results.add(workload, block, seed, 80 if block == plan.CANDIDATES[second] else 70)
            for seed in plan.REPORTING_SEEDS:
                weak = block == plan.CANDIDATES[second] and workload == plan.WORKLOADS[-1]
                results.add(workload, block, seed, 60 + seed if weak else 75)
    assert not set(plan.CHOOSING_SEEDS) & set(plan.REPORTING_SEEDS)
    assert [results.choosing_shortfalls()[name] for name in (first, second)] == [10, 0]
    assert "| 62.0 ± 1.0 | 13.0 |" in results.as_markdown(second)


def test_the_whole_study_on_a_small_plan(treebank, monkeypatch):
    for name in ("WORKLOADS", "CHOOSING_WORKLOADS"):
        monkeypatch.setattr(plan, name, plan.WORKLOADS[:1])
    monkeypatch.setattr(plan, "CHOOSING_SEEDS", (4,))
    monkeypatch.setattr(study.os, "cpu_count", lambda: 1)
    monkeypatch.setattr(sys, "argv", ["study", str(treebank), "--out", str(treebank / "out")])
    study.main()
    scores = [
        json.loads(line) for line in (treebank / "out" / "runs.jsonl").read_text().splitlines()
    ]
    unclipped = [score["accuracy"] for score in scores if score["block"] is None]
    assert f"| None | {sum(unclipped) / 3:.1f} ±" in (treebank / "out" / "results.md").read_text(
        "utf-8"
    )
