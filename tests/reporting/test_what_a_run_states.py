"""The report takes a metric's direction, the step and the settings from the run itself."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import allennlp_clip
from tests.diagnosis.test_verdicts import DYING, FALLING, STEPS, hugging_face, lightning
from tests.reporting.test_readers import LOSS, ROWS, assert_is_the_run, read


def test_the_trainers_best_metric_gives_the_direction(tmp_path):
    run = hugging_face(tmp_path, loss=FALLING, eval_wobble=STEPS / 10, eval_loss=1 + STEPS / 400)
    state = json.loads((run / "trainer_state.json").read_text())
    state["best_metric"] = state["log_history"][-1]["eval_wobble"]
    (run / "trainer_state.json").write_text(json.dumps(state))
    report = allennlp_clip.report(run)
    assert (report.best["metric"], report.best["higher_is_better"]) == ("wobble", True)
    assert report.verdict["word"] == "healthy" and not report.read["guesses"]


@pytest.mark.slow
@pytest.mark.parametrize("block", [None, "monitor"])
def test_lightnings_monitor_and_hyperparameters_make_a_sweep(tmp_path, block):
    pl = pytest.importorskip("lightning.pytorch")
    from allennlp_clip.frameworks.lightning import GradientClipping

    class Module(pl.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch, index):
            self.log("train_loss", self.weight.square().sum(), batch_size=1)
            return self.weight.square().sum()

        def validation_step(self, batch, index):
            self.log("val_loss", self.weight.square().sum(), batch_size=1)
            self.log("val_clarity", 30 - 10 * self.weight.abs().sum(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.lr)

    for rate in (0.003, 0.01):
        callbacks = [pl.callbacks.ModelCheckpoint(monitor="val_clarity", mode="max")]
        pl.Trainer(
            max_epochs=5,
            callbacks=callbacks + ([GradientClipping(block)] if block else []),
            logger=pl.loggers.CSVLogger(tmp_path),
            log_every_n_steps=2,
            enable_progress_bar=False,
        ).fit(Module(rate), [0] * 10, [0])
    report = allennlp_clip.report(tmp_path)
    assert [each["verdict"]["word"] for each in report.runs] == ["healthy"] * 2
    assert report.sweep["learning_rate"] == 0.01 and "best clarity" in report.sweep["text"]


@pytest.mark.parametrize("name", ["train/global_step", "trainer/global_step"])
def test_a_trackers_own_count_of_rows_is_not_the_step(name):
    rows = [
        {"_step": i, name: row["step"], "train/loss": row["loss"]} for i, row in enumerate(ROWS)
    ]
    assert allennlp_clip.report(rows).trouble_step == 201


@pytest.mark.slow
def test_deepspeeds_events_count_samples(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(tmp_path))
    for step in STEPS.tolist():
        loss = ("train_loss", LOSS[step - 1], step - 1)
        for tag, number, steps in [loss, ("lr", 0.001, step)]:
            value = summary_pb2.Summary.Value(tag=f"Train/Samples/{tag}", simple_value=number)
            writer.add_event(event_pb2.Event(step=32 * steps, summary={"value": [value]}))
    writer.close()
    for step in (100, 200, 300):
        (tmp_path / f"global_step{step}").mkdir()
    report = allennlp_clip.report(tmp_path)
    assert report.trouble_step == 201 and report.recommendation.checkpoint.endswith("step200")


DATABASE = """
import mlflow
for name, status in [("first", "FINISHED"), ("second", "FAILED")]:
    mlflow.start_run(run_name=name)
    mlflow.log_param("lr", 0.004)
    for row in rows:
        mlflow.log_metrics({key: row[key] for key in ("loss", "grad_norm", "lr")}, row["step"])
    mlflow.end_run(status)
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mlflow"), reason="needs MLflow")
def test_mlflows_database_is_read_with_each_runs_status_and_left_alone(tmp_path):
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
    program = [sys.executable, "-c", f"rows = {ROWS}{DATABASE}"]
    subprocess.run(program, check=True, cwd=tmp_path, env={**os.environ, **quiet})
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    first, second = allennlp_clip.report(tmp_path)._runs
    assert_is_the_run(first)
    assert (first.name, first.finished, first.settings) == ("first", True, {"lr": 0.004})
    assert "FAILED" in second.error
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_an_earlier_runs_checkpoints_are_not_this_runs(tmp_path):
    hugging_face(tmp_path, checkpoints=[40, 400], loss=FALLING + 1, eval_loss=9 + 0 * STEPS)
    for path in tmp_path.rglob("*.json"):
        os.utime(path, (0, 0))
    hugging_face(tmp_path, checkpoints=[20, 200], loss=DYING)
    report = allennlp_clip.report(tmp_path)
    assert (report.outcome, report.validation, report.steps) == ("diverged", None, 200)
    assert report.recommendation.checkpoint.endswith("checkpoint-20")


def test_a_validation_that_counts_its_own_batches_stands_where_it_was_written(tmp_path):
    path = lightning(tmp_path / "run", train_loss=FALLING) / "metrics.csv"
    header, *rows = path.read_text().splitlines()
    lines = [f"{header},val_loss", *rows[:20], "0,0,,0.9", *rows[20:], "0,1,,0.5"]
    path.write_text("\n".join(lines) + "\n")
    run = read(path)
    assert run.validation_loss.series.steps.tolist() == [199, 399] and not run.reading.set_aside
    assert np.array_equal(run.loss.values, FALLING[9::10])
