"""One run that dies at step 200, as each tool would have logged it. The oracle is that run."""

import csv
import gzip
import io
import json
import math
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from pytest import approx

import allennlp_clip
from allennlp_clip import ReportError
from allennlp_clip.reporting.readers.names import Names
from allennlp_clip.reporting.search import find_sources
from allennlp_clip.storage.log import decoding
from tests.diagnosis.test_verdicts import FALLING, NOISE, STEPS, hugging_face, lightning
from tests.support.logs import clip_report

LOSS = np.where(STEPS > 200, 9 * NOISE, FALLING).round(4)
ROWS = [
    {"step": step, "loss": float(LOSS[step - 1]), "grad_norm": step / 8, "lr": step / 1e5}
    for step in range(5, 401, 5)
]
BAR = "\r {share}%|██▌   | {step}/400 [00:12<00:30,  4.10it/s]"

# Each has a line of training, and one of validation that comes after every hundredth step.
CONSOLES = {
    "trainer": (
        BAR + "{{'loss': '{loss}', 'grad_norm': '{norm}', 'learning_rate': '{lr}', 'epoch': 0.5}}",
        "\r 50%|█| 4/8 [00:01<00:01]{{'eval_loss': {val}, 'eval_runtime': 1.5, 'epoch': 0.5}}",
    ),
    "bars between": (
        " [2025-03-01 10:00:01] iteration {step:8}/     400 | consumed samples:   512 | elapsed "
        "time per iteration (ms): 91.2 | learning rate: {lr:.6E} | lm loss: {loss:.6E} | loss "
        "scale: 1.0 | grad norm: {norm} | number of nan iterations:   0 |",
        " validation loss at iteration {step} | lm loss value: {val:.6E} | lm loss PPL: 2.1E+01 |",
    ),
    "colour and ranks": (
        "[rank0]:2025-03-01 10:00:01,123 - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss:  {loss}  "
        "\x1b[38;2;180;60;0mgrad_norm: {norm}  memory: 1.39GiB(1.46%)  "
        "tps: 1,024  lr: {lr}\x1b[39m\n"
        "[rank1]: step: {step}  loss: {loss}  grad_norm: {norm} lr: {lr}",
        "[rank0]: validate step: {step}  loss: {val}",
    ),
    "no colons": (
        "iter {step}: loss {loss}, time 41.20ms, norm {norm} (+0.12z)| lr {lr}, mfu 12.3%",
        "step {step}: train loss {val}, val loss {val}",
    ),
    "counts in brackets": (
        "03/01 10:00:01 - engine - INFO - Epoch(train) [{epoch}][{batch:3}/100]  lr: {lr:.4e}  "
        "eta: 0:12:01  time: 0.41  memory: 512  grad_norm: {norm}  loss: {loss}  loss_cls: 0.5",
        "03/01 10:00:02 - engine - INFO - Epoch(val) [{epoch}][7/7]  loss: {val}  time: 0.1",
    ),
    "batches of an epoch": (
        "Epoch {epoch}/4, Batch {batch}, Training Loss: {loss}, Grad Norm={norm}, LR={lr}",
        "Epoch {epoch}/4 done. Test set: Average loss: {val}",
    ),
    "a translator": (
        "[10:00:01,123 INFO] Step {step}/100000; acc: 12.00; xent: {loss}; gnorm: {norm}; "
        "lr: {lr}; 11270/8704 tok/s; 4 sec",
        "[10:00:02,123 INFO] Validation xent: {val}\n    no improvement (1/7)",
    ),
    "json": (
        '{{"global_step": {step}, "train/loss": {loss}, "train/grad_norm": {norm}, "lr": {lr}}}',
        '{{"global_step": {step}, "val/loss": {val}}}',
    ),
}


def console_log(name):
    training, validation = CONSOLES[name]
    lines = ["Loading 3 shards: 100%|███| 3/3", "Using a batch size of 32 and seed 1"]
    lines += ["  max_grad_norm: 1.0", "  min_lr: 1e-06", "  learning_rate: 0.004"]
    for row in ROWS:
        step, loss = row["step"], row["loss"]
        place = {"epoch": (step - 1) // 100 + 1, "batch": (step - 1) % 100 + 1, "share": step // 4}
        figures = {**row, **place, "norm": row["grad_norm"], "val": round(loss + 1, 4)}
        lines += [
            each.format(**figures) for each in [training, validation][: 1 + (step % 100 == 0)]
        ]
    return "\n".join(lines) + "\n"


def read(given, **names):
    (source,) = find_sources(given, Names(**names))
    (run,) = source.read()
    return run


def assert_is_the_run(run):
    for column, key in [(run.loss, "loss"), (run.norm, "grad_norm"), (run.rate, "lr")]:
        steps, values = column
        assert steps.tolist() == [row["step"] for row in ROWS], key
        assert values.tolist() == approx([row[key] for row in ROWS], rel=1e-5), key


@pytest.mark.parametrize("name", CONSOLES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_console_log(tmp_path, name, encoding):
    path = tmp_path / "slurm-1.out"
    path.write_text(console_log(name), encoding)
    run = read(path)
    assert_is_the_run(run)
    assert run.validation_loss.series.steps.tolist() == [100, 200, 300, 400]
    assert run.validation_loss.series.values.tolist() == approx(LOSS[99::100] + 1)
    assert allennlp_clip.report(path).trouble_step == 201


EPOCHS = [(n, float(LOSS[20 * n - 1]), round(0.9 - LOSS[20 * n - 1] / 12, 4)) for n in range(1, 21)]
BY_EPOCH = {
    "a line": (
        "lr: 0.002",
        "Epoch {0:02}/20 | train_loss={1} acc=0.5 | val_loss={1} acc={2} | lr=2e-03 | 63s\n"
        "    no improvement (1/7)",
    ),
    "a notebook": ("lr=2e-3\nEpoch\tTraining Loss\tValidation Loss\tAcc", "{0}\t{1}\t{1}\t{2}"),
    "columns": (
        "  epoch    train_loss    valid_acc    valid_loss      lr     dur\n-------  ------",
        "     {0}    \x1b[36m{1}\x1b[0m     {2}     {1}    0.002   00:13",
    ),
    "rules": ("| Epoch | LR | Loss | Val loss | Val acc |", "| {0}/20 | 0.002 | {1} | {1} | {2} |"),
}


@pytest.mark.parametrize("name", BY_EPOCH)
def test_a_line_for_each_epoch(tmp_path, name):
    header, row = BY_EPOCH[name]
    lines = [header, *(row.format(*each) for each in EPOCHS), "TEST: loss=0.1 | accuracy=0.96"]
    (tmp_path / "a.log").write_text("\n".join(lines))
    run, (_, losses, scores) = read(tmp_path / "a.log"), map(list, zip(*EPOCHS))
    assert run.loss.values.tolist() == losses and set(run.rate.values) == {0.002}
    assert run.validation.series.values.tolist()[:19] == scores[:19]
    assert "diverged at epoch 11" in allennlp_clip.report(tmp_path / "a.log").verdict["text"]


def test_lines_without_a_step_after_a_bar_for_the_data(tmp_path):
    lines = ["Map: 50%|█ | 45/90", "Map: 100%|██| 90/90", *(f"Epoch 1 - loss: {x}" for x in LOSS)]
    (tmp_path / "a.log").write_text("\n".join(lines))
    run = read(tmp_path / "a.log")
    assert (run.loss.steps.tolist(), run.loss.values.tolist()) == (STEPS.tolist(), LOSS.tolist())


def test_a_run_that_stopped_before_its_first_loss_says_why(tmp_path):
    (tmp_path / "a.log").write_text("lr: 0.1\nTraceback (most recent call last):\nKeyError: 'x'")
    with pytest.raises(ReportError, match=r"stopped before it logged a loss\. KeyError: 'x'"):
        allennlp_clip.report(tmp_path / "a.log")


def test_a_traceback_and_a_loss_that_is_left_out(tmp_path):
    lines = console_log("bars between").splitlines()[:30]
    lines += [f" iteration {n}/ 400 | grad norm: nan | lr: 1e-3 |" for n in (140, 145, 150)]
    lines += [
        "Traceback (most recent call last):",
        '  File "a.py", line 7, in step',
        "    loss = 3",
    ]
    (tmp_path / "a.log").write_text("\n".join([*lines, "RuntimeError: found NaN in step 150"]))
    report = allennlp_clip.report(tmp_path / "a.log")
    assert report.outcome == "diverged" and "RuntimeError: found NaN" in str(report)


def test_standard_input_and_names_that_the_user_gives(monkeypatch, capsys):
    text = "".join(f"tick={row['step']} cost={row['loss']} loss=1\n" for row in ROWS)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    clip_report("-", "--step", "tick", "--loss", "cost", "--json")
    (found,) = json.loads(capsys.readouterr().out)["runs"]
    assert (found["trouble_step"], found["names"]) == (201, {"step": "tick", "loss": "cost"})
    with pytest.raises(ReportError, match=r"--loss is cots.*loss, grad_norm"):
        allennlp_clip.report(ROWS, loss="cots")


@pytest.mark.parametrize("name", ["mean_loss", "loss_step", "Train/Samples/train_loss"])
def test_rows_in_memory(name):
    rows = [{name if key == "loss" else key: value for key, value in row.items()} for row in ROWS]
    assert_is_the_run(read(rows))
    assert allennlp_clip.report(rows).names["loss"] == name


@pytest.mark.slow
def test_a_data_frame():
    frame = pytest.importorskip("pandas").DataFrame([*ROWS, {"step": 400, "val_loss": 1}])
    assert_is_the_run(read(frame))
    assert_is_the_run(read(frame.set_index("step")))
    frame.loc[20:, "loss"] = math.nan
    assert allennlp_clip.report(frame).trouble_step == 101


def as_csv(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        as_csv(ROWS[::-1]),
        as_csv(ROWS, ";").replace(".", ","),
        as_csv(ROWS, "\t"),
        "My run,,,\r\n,,,\r\n" + as_csv(ROWS).rstrip(),
        as_csv([{**row, "val_loss": ""} for row in ROWS]).replace(",\r", "\r"),
        as_csv(ROWS) + "405,1.25,50.6,0.",
        as_csv(ROWS).replace("\r\n", "\r\n  \r\n", 3),
    ],
    ids=["newest first", "decimal commas", "tabs", "a title", "no trailing commas", "cut", "gaps"],
)
def test_a_table_as_people_save_it(tmp_path, text):
    (tmp_path / "run.csv").write_bytes(text.encode("utf-8-sig"))
    assert_is_the_run(read(tmp_path / "run.csv"))


def test_wandbs_export_of_two_runs(tmp_path):
    rows = [
        {
            "Step": row["step"],
            **{
                f"{run} - train/loss{twin}": loss + len(twin)
                for run, loss in [("calm - 1", FALLING[row["step"] - 1]), ("wild-2", row["loss"])]
                for twin in ("", "__MIN", "__MAX")
            },
        }
        for row in ROWS
    ]
    (tmp_path / "export.csv").write_text(as_csv(rows))
    found = allennlp_clip.report(tmp_path / "export.csv").runs
    assert [(each["run"], each["trouble_step"]) for each in found] == [
        ("calm - 1", None),
        ("wild-2", 201),
    ]


WRITERS = {
    "wandb": """
run = wandb.init(dir=folder, mode="offline", config={"lr": 0.004}, settings={"console": "off"})
for row in rows:
    run.log({"padding": "x" * 900, **{f"train/{key}": row[key] for key in keys}}, row["step"])
run.finish()
""",
    "mlflow": """
mlflow.set_tracking_uri(pathlib.Path(folder, "mlruns").as_uri())
with mlflow.start_run():
    mlflow.log_param("lr", 0.004)
    for row in rows:
        mlflow.log_metrics({f"train/{key}": row[key] for key in keys}, row["step"])
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("tool", WRITERS)
def test_a_folder_that_the_real_tool_wrote_offline(tmp_path, monkeypatch, tool):
    if not find_spec(tool):
        pytest.skip(f"needs {tool}")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    given = f"folder, rows, keys = {str(tmp_path)!r}, {ROWS}, ['loss', 'grad_norm', 'lr']"
    program = f"import pathlib, {tool}\n{given}{WRITERS[tool]}"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
    run = read(tmp_path)
    assert_is_the_run(run)
    assert run.finished and run.settings == {"lr": 0.004}


def write_events(folder, rows):
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer, value = EventFileWriter(str(folder)), summary_pb2.Summary.Value
    for row in rows:
        values = [value(tag=f"train/{key}", simple_value=row[key]) for key in ("loss", "grad_norm")]
        writer.add_event(event_pb2.Event(step=row["step"], summary={"value": values}))
    writer.close()
    return next(folder.iterdir())


def test_a_trainer_that_dies_after_its_last_checkpoint(tmp_path):
    hugging_face(tmp_path, checkpoints=[100, 200], loss=FALLING, grad_norm=NOISE)
    (tmp_path / "checkpoint-200" / "trainer_state.json").write_text("")  # As a kill leaves it.
    dead = {"loss": 0, "grad_norm": math.nan}
    write_events(tmp_path / "runs" / "a", [{**r, **dead} if r["step"] > 200 else r for r in ROWS])
    report = allennlp_clip.report(tmp_path)
    assert (report.outcome, report.trouble_step) == ("diverged", 201)
    assert report.recommendation.checkpoint.endswith("checkpoint-100")


def test_files_that_are_damaged_or_too_large(tmp_path, monkeypatch):
    events = write_events(tmp_path / "events", ROWS)
    data = events.read_bytes()
    events.write_bytes(data[:2000] + bytes(64) + data[2064:])
    (tmp_path / "deep.json").write_text("[" * 200_000)
    (tmp_path / "large.log").write_bytes(gzip.compress(b"loss: 1\n" * 500_000))
    monkeypatch.setattr(decoding, "MAX_BYTES", 1 << 20)
    report = allennlp_clip.report(events)
    assert report.verdict["word"] == "cannot tell" and "damaged at byte" in report.verdict["text"]
    for path, message in [
        ("deep.json", "no loss"),
        ("large.log", "1 MB"),
    ]:
        with pytest.raises(ReportError, match=message):
            allennlp_clip.report(tmp_path / path)


@pytest.mark.slow
def test_a_lightning_checkpoint_is_placed_by_the_count_that_its_log_uses(tmp_path):
    pl = pytest.importorskip("lightning.pytorch")

    class Manual(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.automatic_optimization = torch.nn.Parameter(torch.ones(1)), False

        def training_step(self, batch, index):
            if index % 4 == 3:
                self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    run = lightning(tmp_path / "run", train_loss=LOSS)
    saving = pl.callbacks.ModelCheckpoint(run, save_top_k=-1, every_n_train_steps=20)
    quiet = {"logger": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=1, callbacks=[saving], **quiet).fit(Manual(), [0] * 400)
    assert allennlp_clip.report(run).recommendation.checkpoint.endswith("step=40.ckpt")
