"""Every point keeps its place, and the report says what it has left out."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import allennlp_clip
from allennlp_clip import ReportError
from allennlp_clip.storage.log import files
from tests.diagnosis.test_evidence import GOOD_LINES
from tests.diagnosis.test_verdicts import DYING, FALLING, STEPS, hugging_face
from tests.reporting.test_readers import ROWS, assert_is_the_run, read
from tests.support.logs import write_log

TRACEBACK = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    loss = 3"]


def saved(folder, lines, name="a.log"):
    (folder / name).write_text("\n".join(lines) + "\n", "utf-8")
    return folder / name


@pytest.mark.parametrize(
    "lines",
    [
        [*GOOD_LINES[:200], *TRACEBACK, "requests.ReadTimeout: slow", *GOOD_LINES[200:]],
        [*GOOD_LINES[:200], *TRACEBACK, "_queue.Empty", *GOOD_LINES[200:]],
        [*GOOD_LINES[:200], *TRACEBACK, *GOOD_LINES[200:210], "_queue.Empty", *GOOD_LINES[210:]],
        [*GOOD_LINES, "Best loss 0.49 at step 390"],
        [*GOOD_LINES, "word " + "1" * 2000 + "x"],
        ["resume: None", *GOOD_LINES],
    ],
)
def test_other_lines_cost_no_point(tmp_path, lines):
    run = read(saved(tmp_path, lines))
    assert run.loss.steps.tolist() == STEPS.tolist() and run.error is None
    assert run.loss.values.tolist() == FALLING.round(4).tolist()


@pytest.mark.parametrize("proof, points", [("Resuming from step 100", 400), ("", 500)])
def test_points_are_set_aside_only_on_proof_of_a_resume(tmp_path, proof, points):
    report = allennlp_clip.report(saved(tmp_path, [*GOOD_LINES[:200], proof, *GOOD_LINES[100:]]))
    assert (report.read["points"], report.read["set_aside"]) == (points, 500 - points)
    assert ("A resume has replaced 100" in " ".join(str(report).split())) == bool(proof)


def test_a_new_job_in_the_same_file_is_a_new_run(tmp_path):
    dead = [f"step {step} loss {loss:.3f}" for step, loss in zip(STEPS, DYING)]
    report = allennlp_clip.report(saved(tmp_path, [*dead, *GOOD_LINES, *GOOD_LINES[:150]]))
    found = [(each["verdict"]["word"], each["read"]["points"]) for each in report.runs]
    assert found == [("diverged", 400), ("healthy", 400), ("healthy", 150)]


def test_a_job_ends_where_the_trainer_says_that_it_has_finished(tmp_path):
    def job(losses, first_epoch):
        lines = [
            str({"loss": round(float(loss), 4), "epoch": first_epoch + index / 8})
            for index, loss in enumerate(losses[::10])
        ]
        return [*lines, "{'train_runtime': 9.0, 'train_loss': 1.0}"]

    report = allennlp_clip.report(saved(tmp_path, job(FALLING, 0.125) + job(30 * FALLING, 6)))
    assert [(run["outcome"], run["steps"]) for run in report.runs] == [("finished", 40)] * 2


def test_the_last_of_many_jobs_in_a_file_is_explained(tmp_path):
    dead = [f"step {step} loss {loss:.3f}" for step, loss in zip(STEPS, DYING)]
    text = str(allennlp_clip.report(saved(tmp_path, GOOD_LINES * 4 + dead)))
    assert text.count("Recommendation:") == 1 and "job 5\n  The run diverged" in text


@pytest.mark.parametrize("untrained", [[], ["val accuracy 0.1"]])
def test_a_validation_before_training_belongs_to_the_job_that_follows(tmp_path, untrained):
    def job(last_accuracy):
        accuracies = [0.6, 0.8, 0.9, last_accuracy]
        lines = list(untrained)
        for index, accuracy in enumerate(accuracies):
            lines += [*GOOD_LINES[100 * index : 100 * (index + 1)], f"val accuracy {accuracy}"]
        return lines

    report = allennlp_clip.report(saved(tmp_path, [*job(0.92), *job(0.12), *job(0.92)]))
    assert [run["verdict"]["word"] for run in report.runs] == ["healthy", "diverged", "healthy"]


@pytest.mark.parametrize("counter", ["batch", "step"])
def test_a_count_that_starts_again_in_each_epoch(tmp_path, counter):
    rows = [f"{n // 50},{n % 50},{0.3 * 100 ** (n / 300)}" for n in range(300)]
    path = saved(tmp_path, [f"epoch,{counter},loss", *rows], "a.csv")
    assert read(path).loss.steps.tolist() == list(range(300))
    assert allennlp_clip.report(path).outcome == "diverged"


def test_lightnings_bar_with_a_nan_and_a_torn_character(tmp_path):
    losses = [f"{loss:.3f}" for loss in FALLING[:300]] + ["nan.0"] * 100
    bars = (
        f"Epoch 0: 5%|██| {n}/400 [00:01, v_num=0, train_loss={x}]" for n, x in zip(STEPS, losses)
    )
    data = "\r".join(bars).encode()
    (tmp_path / "a.log").write_bytes(data.replace("█".encode(), "█".encode()[:2], 1))
    report = allennlp_clip.report(tmp_path / "a.log")
    assert (report.trouble_step, report.read["points"]) == (301, 400)


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        (
            "summary.csv",
            "step,loss,grad_norm,lr,val_loss\n"
            + "".join("{step},{loss},{grad_norm},{lr},NA\n".format(**row) for row in ROWS),
        ),
    ],
    ids=["a list", "lines", "jsonl", "columns", "NA"],
)
def test_rows_in_any_shape(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert_is_the_run(read(tmp_path if name.endswith("csv") else tmp_path / name))


def test_it_names_the_metrics_that_it_left_out(tmp_path):
    run = hugging_face(tmp_path, loss=FALLING, eval_wobble=STEPS, eval_accuracy=STEPS / 500)
    report = allennlp_clip.report(run)
    assert report.read["left_out"] == ["eval_wobble"] and "Left out: eval_wobble" in " ".join(
        str(report).split()
    )
    assert report.read["guesses"] == ["a higher eval_accuracy is better"]


def test_the_settings_before_a_run_do_not_crowd_out_its_metrics(tmp_path):
    settings = [f"option{number}: 1" for number in range(200)]
    lines = [f"{line} wobble 3" for line in GOOD_LINES]
    assert allennlp_clip.report(saved(tmp_path, settings + lines)).read["left_out"] == ["wobble"]


def test_a_trainer_that_never_logged_is_told_the_setting(tmp_path):
    (tmp_path / "checkpoint-90").mkdir()
    state = {"global_step": 90, "max_steps": 90, "log_history": []}
    (tmp_path / "checkpoint-90" / "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(ReportError, match="Lower logging_steps"):
        allennlp_clip.report(tmp_path)


@pytest.mark.parametrize("good_lines", [0, 3])
def test_a_huge_line_is_refused_before_it_is_in_memory(tmp_path, monkeypatch, good_lines):
    log = write_log(tmp_path / "run", [1.0] * good_lines) / files.LOG_NAME
    with open(log, "ab" if good_lines else "wb") as file:
        file.write(b'{"step": 4, "largest": "' + b"x" * 30_000_000)
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(ReportError, match="a line of over 1 MB"):
            allennlp_clip.report(log)
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_the_command_imports_neither_torch_nor_allennlp(tmp_path):
    command = Path(sys.executable).with_name("clip-report")
    run = write_log(tmp_path / "run", [1.0] * 400, losses=DYING.tolist())
    arguments = [sys.executable, "-X", "importtime", command, run, "--plot", tmp_path / "a.png"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "diverged" in done.stdout and "numpy" in imported
    assert imported.isdisjoint(["torch", "allennlp"])
