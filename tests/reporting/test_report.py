import gzip
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from allennlp_clip.reporting.sources import Source
from allennlp_clip.reporting.summary import summarise_all
from allennlp_clip.reporting.text import as_text
from tests.support.logs import FORMAT_1, clip_report, write_log
from tests.support.loops import train
from tests.support.tensors import NORM

STEADY = [1.0, 1.2, 0.8, 0.9, 1.1] * 20
FALLING = [3 * 0.97**step * noise for step, noise in enumerate(STEADY)]


def codes_of(found, *but):
    return [finding["code"] for finding in found["findings"] if finding["code"] not in but]


@pytest.fixture
def report(capsys):
    def run(*arguments):
        capsys.readouterr()
        clip_report(*arguments)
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


@pytest.mark.parametrize(
    "log, codes",
    [
        ({"norms": STEADY, "thresholds": 1.0}, []),
        ({"norms": STEADY, "rule": "monitor"}, []),
        ({"norms": STEADY, "thresholds": 0.001, "rule": "value"}, []),
        ({"norms": STEADY, "thresholds": 50.0}, []),
        ({"norms": STEADY, "thresholds": 0.001}, ["too_low"]),
        ({"norms": STEADY, "thresholds": [1.0] * 50 + [1e-9] * 50}, ["collapsed"]),
        ({"norms": [*STEADY, None], "thresholds": 1.0}, ["skips"]),
        ({"norms": [None] * 3, "rule": "monitor"}, ["skips"]),
        ({"norms": STEADY, "losses": FALLING, "rule": "monitor"}, []),
        ({"norms": STEADY * 9, "losses": STEADY * 9, "rule": "monitor"}, ["not_learning"]),
        ({"norms": STEADY, "losses": [x - 1 for x in FALLING], "rule": "monitor"}, []),
        ({"norms": STEADY, "losses": [*FALLING[:50], 900, *FALLING[51:]], "rule": "monitor"}, []),
        ({"norms": STEADY, "losses": FALLING[:70] + [2.5] * 30, "rule": "monitor"}, ["setback"]),
        (
            {"norms": STEADY * 2, "losses": FALLING + [2.5] * 100, "rule": "monitor"},
            ["diverged"],
        ),
        (
            {"norms": STEADY, "losses": [2.8, 2.7, 90, 20] + [2.6] * 96, "rule": "monitor"},
            ["dead", "learning_rate_too_high"],
        ),
        ({"norms": [*STEADY, 99, *STEADY], "rule": "monitor"}, []),
        ({"norms": STEADY + [0] * 100, "thresholds": 1.0}, []),
        ({"norms": STEADY + [99] * 100, "thresholds": 50.0}, []),
        ({"norms": STEADY, "thresholds": 1.0, "error": "KeyboardInterrupt"}, ["stopped"]),
        (
            {"norms": [*STEADY, 30, 1e9], "thresholds": 5.0, "error": "ValueError: nan loss"},
            ["stopped", "diverged"],
        ),
    ],
)
def test_findings(tmp_path, report, log, codes):
    run = write_log(tmp_path / "run", **log)
    (found,) = report(run, "--json")
    # Without a loss, or any trouble, there is no telling whether the run has learnt.
    is_unknown = "losses" not in log and found["trouble_step"] is None
    assert (codes_of(found).count("cannot_judge"), codes_of(found, "cannot_judge")) == (
        is_unknown,
        codes,
    )
    text = " ".join(report(run).split())
    assert all(finding["text"] in text for finding in found["findings"])


def test_findings_about_one_part(tmp_path, report):
    block = {"type": "chain", "clippers": [{"type": "autoclip", "scope": "layer"}, NORM]}
    train([[1e-8 * i, 0] for i in range(1, 21)] + [[1, 0]] * 60, block, tmp_path)
    found = {item["code"]: item["text"] for item in report(tmp_path, "--json")[0]["findings"]}
    assert "'clippers[0]/(root)'" in found["collapsed"]


def test_a_long_explosion_does_not_set_the_suggestion(tmp_path, report):
    run = write_log(tmp_path / "run", STEADY[:5] + [1e6] * 500, rule="monitor", error="NaN")
    assert report(run, "--json")[0]["suggestion"]["block"] == {"type": "norm", "max_norm": 1}


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data + b'{"step":101,"largest":"\xc3',
        lambda data: data.rstrip(),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.decode().encode("utf-16-le"),
        lambda data: data.replace(b"\n", b"\r"),
        gzip.compress,
        lambda data: data.replace(b"false}", b'false, "clipper": null, "parts": null}'),
    ],
)
def test_harmless_differences_in_the_file(tmp_path, report, change):
    run = write_log(tmp_path / "run", STEADY, 1.0)
    expected, log = report(run), run / "gradient_clipping.jsonl"
    log.write_bytes(change(log.read_bytes()))
    assert report(run) == expected


@pytest.mark.parametrize("indent", [None, 2])
def test_a_log_that_has_lost_its_lines_is_named_with_the_fix(tmp_path, capsys, indent):
    log = write_log(tmp_path / "run", STEADY) / "gradient_clipping.jsonl"
    log.write_text(json.dumps(list(map(json.loads, log.read_text().splitlines())), indent=indent))
    with pytest.raises(SystemExit, match="1"):
        clip_report(log)
    assert "jq -c" in capsys.readouterr().err


LINE = {"step": 2, "norm": 1, "threshold": 1, "clipped": False, "skipped": False, "largest": None}


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"step": 2, "no', "line 2 is not valid JSON"),
        ("[2]", "line 2: it is not a JSON object"),
        ('{"step": 2}', "line 2 has no 'norm'"),
        ('{"format_version": 3}', "newer.*Upgrade"),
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
        clip_report(log)
    assert re.search(message, capsys.readouterr().err)


def test_bad_runs_are_named_and_good_ones_still_reported(tmp_path, capsys):
    good, empty = write_log(tmp_path / "good", STEADY), write_log(tmp_path / "empty", [])
    (tmp_path / "bare").mkdir()
    with pytest.raises(SystemExit, match="1"):
        clip_report(tmp_path / "missing", tmp_path / "bare", empty, good)
    out, err = capsys.readouterr()
    assert str(good) in out
    assert re.search(r"missing does not exist.*\n.*has no gradient_clipping.*\n.*is empty", err)


@pytest.mark.slow
def test_a_log_that_pandas_saved_again(tmp_path, report):
    pandas = pytest.importorskip("pandas")
    train([[3, 4], [float("nan"), 0], [0.5, 0]], {**NORM, "scope": "layer"}, tmp_path)
    expected, log = report(tmp_path), tmp_path / "gradient_clipping.jsonl"
    pandas.read_json(log, lines=True).to_json(log, orient="records", lines=True)
    assert report(tmp_path) == expected


def test_nul_bytes_are_a_named_gap(tmp_path, report):
    log = write_log(tmp_path / "run", STEADY, 1.0) / "gradient_clipping.jsonl"
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(
        b"".join([*lines[:40], lines[40][:9], b"\0" * 900, lines[49][30:], *lines[50:]])
    )
    (found,) = report(log, "--json")
    assert found["steps"] == 90
    assert re.search("41 to 50.*NUL bytes on line 41", found["findings"][-1]["text"])


@pytest.mark.parametrize("fixture", sorted(FORMAT_1.iterdir()), ids=lambda path: path.name)
def test_logs_of_format_1_open_whole(report, fixture):
    lines = list(map(json.loads, (fixture / "gradient_clipping.jsonl").read_text().splitlines()))
    (found,) = report(fixture, "--json")
    assert (found["steps"], found["clipped_steps"]) == (11, sum(line["clipped"] for line in lines))
    assert found["norm"]["max"] == max(line["norm"] for line in lines)
    assert found["parts"].keys() == lines[0].get("parts", {}).keys()


def with_epochs(run, losses, accuracies, **trainer):
    (run / "config.json").write_text(
        json.dumps({"trainer": {"validation_metric": "+accuracy", **trainer}})
    )
    for epoch, (loss, accuracy) in enumerate(zip(losses, accuracies)):
        figures = {"training_loss": loss, "validation_accuracy": accuracy}
        (run / f"metrics_epoch_{epoch}.json").write_text(json.dumps(figures))
    return run


@pytest.mark.parametrize(
    "losses, accuracies, outcome, codes",
    [
        ([2.0, 0.01], [0.6, 0.9], "finished", []),
        ([2.7, 2.6, 2.6], [0.12, 0.12, 0.12], "dead", ["dead"]),
        ([211967, 2.6, 2.6], [0.12, 0.16, 0.12], "dead", ["dead"]),
        ([1.5, 211967, 0.8], [0.6, 0.5, 0.75], "finished", ["cannot_judge"]),
        ([1.5, 0.8, 2.6], [0.6, 0.7, 0.12], "diverged", ["diverged"]),
    ],
)
def test_the_epochs_tell_the_outcome_where_the_log_has_no_losses(
    tmp_path, report, losses, accuracies, outcome, codes
):
    run = with_epochs(write_log(tmp_path / "run", STEADY, rule="monitor"), losses, accuracies)
    (found,) = report(run, "--json")
    assert (found["outcome"], [finding["code"] for finding in found["findings"]]) == (
        outcome,
        codes,
    )
    assert found["validation"] == {"metric": "accuracy", "value": accuracies[-1]}
    assert (found["recommendation"]["block"] is None) == (outcome == "finished")


def test_runs_stand_side_by_side_with_what_differs(tmp_path, report):
    runs = [write_log(tmp_path / str(lr), STEADY, losses=FALLING) for lr in (1, 2)]
    for lr, run in enumerate(runs, 1):
        with_epochs(run, [1], [lr / 4], optimizer={"type": "sgd", "lr": lr})
    text = report(*runs)
    assert re.search(
        r"run +lr +verdict +best accuracy\n1 +1 +healthy +0.25\n2 +2 +healthy +0.5", text
    )


@pytest.mark.parametrize(
    "log, said, unsaid",
    [
        (
            {"norms": STEADY, "rule": "monitor", "losses": FALLING},
            "Change nothing",
            "gradient_clipper|worst",
        ),
        ({"norms": STEADY, "thresholds": 50.0, "losses": FALLING}, "Change nothing", "warm"),
        ({"norms": STEADY, "thresholds": 50.0}, "Log a validation score", "Change nothing"),
        ({"norms": STEADY, "thresholds": 0.001}, "Raise max_norm", "auto"),
        (
            {"norms": STEADY + [1e6] * 50, "thresholds": 50.0, "losses": FALLING + [1e9] * 50},
            "type: 'auto'",
            "Raise|far below",
        ),
        (
            {"norms": STEADY, "thresholds": [1.0] * 50 + [1e-9] * 50, "rule": "zclip"},
            "'auto'",
            "min_norm",
        ),
        (
            {"norms": [1e-9, 1, 1, 1] * 25, "thresholds": [1.0] + [1e-9] * 99, "rule": "autoclip"},
            "min_norm: 0.01",
            "'auto'",
        ),
        (
            {
                "norms": [1e-9, 1, 1, 1] * 25,
                "thresholds": [1.0] + [1e-9] * 99,
                "rule": {"type": "autoclip", "min_norm": 1e-12},
            },
            "'auto'",
            "min_norm",
        ),
    ],
)
def test_there_is_one_recommendation_and_it_fits(tmp_path, report, log, said, unsaid):
    text = report(write_log(tmp_path / "run", **log)).replace(str(tmp_path), "")
    assert text.count("Recommendation:") == 1 and said in text and not re.search(unsaid, text)


def test_a_block_added_on_resume_is_no_damage(tmp_path, report):
    train([[1, 0]] * 3, NORM, tmp_path, after=10)
    assert codes_of(report(tmp_path, "--json")[0]) == ["cannot_judge"]


@pytest.mark.slow
def test_watch_follows_a_live_run_until_it_ends(tmp_path):
    command = [sys.executable, "-c", "from allennlp_clip.reporting.command import main; main()"]
    options = [tmp_path / "run", "--watch", "--json", "--interval", "0.05"]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as watcher:

        def wait_for(steps):
            return next(
                line for line in watcher.stdout if json.loads(line)["runs"][0]["steps"] == steps
            )

        try:
            pipeline = train([[1, 0]] * 5, NORM, tmp_path / "run", closes=False)
            assert '"unfinished"' in wait_for(5)
            pipeline = train([[2, 0]], NORM, tmp_path / "run", after=2, closes=False)  # A resume.
            assert '"max": 2.0' in wait_for(3)
            pipeline.close()
            assert watcher.wait(120) == 0
        finally:
            watcher.kill()


FIGURES = st.sampled_from([None, 0.0, 1e-300, 0.5, 1.0, 2.0, 40.0, 1e300])
LINES = st.fixed_dictionaries(
    {
        **dict.fromkeys(["norm", "threshold", "norm_after"], FIGURES),
        **dict.fromkeys(["clipped", "skipped"], st.booleans()),
        "loss": FIGURES | st.just(-1.0),
        "reason": st.sampled_from([None, "nonfinite_loss", "loss"]),
        "epoch": st.integers(0, 2),
    }
)


@settings(max_examples=300)
@given(
    st.lists(LINES, min_size=1, max_size=12),
    st.lists(st.tuples(FIGURES | st.just(float("nan")), FIGURES), max_size=3),
    st.sampled_from([None, "NonFiniteGradientError"]),
    st.sampled_from(["monitor", "auto", "autoclip"]),
)
def test_any_log_gets_a_report_in_strict_json(lines, epochs, error, rule):
    with tempfile.TemporaryDirectory() as folder:
        run = with_epochs(
            write_log(Path(folder), [], error=error), *([e[i] for e in epochs] for i in (0, 1))
        )
        lines[0]["clipper"] = {"type": rule}
        records = (json.dumps({**line, "step": i}) + "\n" for i, line in enumerate(lines, 1))
        (run / "gradient_clipping.jsonl").write_text("".join(records))
        for kind in ("model", "training"):
            (run / f"{kind}_state_e1_b0.th").touch()
        summaries = summarise_all(Source(folder).read())
    assert json.loads(json.dumps(summaries, allow_nan=False))[0]["steps"] == len(lines)
    assert as_text(summaries).count("Recommendation:") == 1
