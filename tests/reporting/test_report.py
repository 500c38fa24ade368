import json
import re

import numpy as np
import pytest
from allennlp.common import Params
from pytest import approx

from tests.support.logs import write_log
from tests.support.runs import CONFIGS, allennlp, column, metrics
from tests.support.tensors import NORM
from tests.support.trainers import trainer

STEADY = [1.0, 1.2, 0.8, 0.9, 1.1] * 20


@pytest.fixture
def report(capsys):
    def run(*arguments):
        capsys.readouterr()
        allennlp("clip-report", *arguments)
        out = capsys.readouterr().out
        return json.loads(out)["runs"] if "--json" in arguments else out

    return run


def test_the_figures_match_numpy(tmp_path, report):
    norms = np.random.RandomState(0).lognormal(0, 1, 200).tolist()
    run = write_log(tmp_path / "run", [*norms, None], 2.0)
    (found,) = report(run, "--json")
    assert (found["steps"], found["skipped_steps"], found["threshold"]) == (201, 1, 2)
    assert found["clip_rate"] == approx(sum(norm > 2 for norm in norms) / 201)
    assert list(found["norm"].values()) == approx(np.percentile(norms, [0, 10, 50, 90, 99, 100]))
    assert [spike["step"] for spike in found["spikes"]] == list(np.argsort(norms)[:-4:-1] + 1)
    assert re.search(
        rf"step {np.argmax(norms) + 1} +{max(norms):.3g} +yes +layer.weight", report(run)
    )


@pytest.mark.parametrize(
    "log, codes",
    [
        ({"norms": STEADY, "thresholds": 1.0}, []),
        ({"norms": STEADY, "rule": "monitor"}, []),
        ({"norms": STEADY, "thresholds": 0.001, "rule": "value"}, []),
        ({"norms": STEADY, "thresholds": 50.0}, ["never_fires"]),
        ({"norms": STEADY, "thresholds": 0.001}, ["too_low"]),
        ({"norms": STEADY, "thresholds": [1.0] * 50 + [1e-9] * 50}, ["collapsed"]),
        ({"norms": [*STEADY, None], "thresholds": 1.0}, ["skips"]),
        ({"norms": [None] * 3, "rule": "monitor"}, ["skips"]),
        ({"norms": [*STEADY, 99, *STEADY], "rule": "monitor"}, ["unclipped_spikes"]),
        ({"norms": STEADY + [0] * 100, "thresholds": 1.0}, ["vanishing"]),
        ({"norms": STEADY + [99] * 100, "thresholds": 50.0}, ["growth"]),
        ({"norms": STEADY, "thresholds": 1.0, "error": "KeyboardInterrupt"}, ["stopped"]),
        (
            {"norms": [*STEADY, 30, 1e9], "thresholds": 5.0, "error": "ValueError: nan loss"},
            ["stopped", "growth", "rarely_fires"],
        ),
    ],
)
def test_findings(tmp_path, report, log, codes):
    run = write_log(tmp_path / "run", **log)
    (found,) = report(run, "--json")
    assert [finding["code"] for finding in found["findings"]] == codes
    text = " ".join(report(run).split())
    assert all(finding["text"] in text for finding in found["findings"])


def test_a_report_shows_parts_and_what_grad_norm_did(tmp_path, report):
    trainer([[3, 4], [0.1, 0]], {**NORM, "scope": "parameter"}, tmp_path, grad_norm=2.0).train()
    text = " ".join(report(tmp_path).split())
    assert "weight 50.0% 1 2" in text
    assert "clipped 50.0% of steps" in text and "norms reached 5." in text


def test_findings_about_one_part(tmp_path, report):
    block = {"type": "chain", "clippers": [{"type": "autoclip", "scope": "layer"}, NORM]}
    trainer([[1e-8 * i, 0] for i in range(1, 21)] + [[1, 0]] * 60, block, tmp_path).train()
    found = {item["code"]: item["text"] for item in report(tmp_path, "--json")[0]["findings"]}
    assert "'clippers[0]/(root)'" in found["part_collapsed"]
    assert "'clippers[1]'" in found["part_never_fires"]


def test_the_suggested_block_rescues_a_diverging_run(tmp_path, report):
    with pytest.raises(ValueError, match="nan loss"):
        allennlp("train", CONFIGS / "monitor.jsonnet", "-s", tmp_path / "monitor")
    share, pasted = re.search(
        r"clipped ([\d.]+)% of.*\n\n(.*)", report(tmp_path / "monitor")
    ).groups()
    config = tmp_path / "pasted.jsonnet"
    config.write_text(f"(import '{CONFIGS}/tagger.libsonnet') + {{ trainer+: {{ {pasted} }} }}")
    allennlp("train", config, "-s", tmp_path / "rescued")
    assert metrics(tmp_path / "rescued")["validation_accuracy"] > 0.9
    limit = Params.from_file(config)["trainer"]["gradient_clipper"]["max_norm"]
    over = [(norm or 0) > limit for norm in column(tmp_path / "monitor", "norm")]
    assert float(share) == approx(100 * np.mean(over), abs=0.06)


def test_a_long_explosion_does_not_set_the_suggestion(tmp_path, report):
    run = write_log(tmp_path / "run", STEADY[:5] + [1e6] * 500, rule="monitor")
    assert report(run, "--json")[0]["suggestion"]["block"] == {"type": "norm", "max_norm": 1}


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data + b'{"step":101,"largest":"\xc3',
        lambda data: data.rstrip(),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
    ],
)
def test_harmless_differences_in_the_file(tmp_path, report, change):
    run = write_log(tmp_path / "run", STEADY, 1.0)
    expected, log = report(run), run / "gradient_clipping.jsonl"
    log.write_bytes(change(log.read_bytes()))
    assert report(run) == expected


LINE = {"step": 2, "norm": 1, "threshold": 1, "clipped": False, "skipped": False, "largest": None}


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"step": 2, "no', "line 2 is not valid JSON"),
        ("[2]", "line 2: it is not a JSON object"),
        ('{"step": 2}', "line 2 has no 'norm'"),
        ('{"format_version": 2}', "newer.*Upgrade"),
        (json.dumps({**LINE, "norm": "big"}), "line 2: 'norm' is \"big\""),
        (json.dumps({**LINE, "norm": -1}), "'norm' is -1"),
        (json.dumps({**LINE, "clipped": None}), "'clipped' is null"),
        (json.dumps({**LINE, "step": 1}), "step 1 comes after step 1"),
        (json.dumps({**LINE, "step": 10**30}), "line 2"),
        (json.dumps({**LINE, "parts": {"a": 1}}), "'a' is 1"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, capsys, line, message):
    log = write_log(tmp_path / "run", [1.0]) / "gradient_clipping.jsonl"
    log.write_text(f"{log.read_text()}{line}\n")
    with pytest.raises(SystemExit, match="1"):
        allennlp("clip-report", log)
    assert re.search(message, capsys.readouterr().err)


def test_bad_runs_are_named_and_good_ones_still_reported(tmp_path, capsys):
    good, empty = write_log(tmp_path / "good", STEADY), write_log(tmp_path / "empty", [])
    with pytest.raises(SystemExit, match="1"):
        allennlp("clip-report", tmp_path / "missing", tmp_path, empty, good)
    out, err = capsys.readouterr()
    assert str(good) in out
    assert re.search(r"missing does not exist.*\n.*has no gradient_clipping.*\n.*is empty", err)
