"""Runs of each kind, from each framework's own files, and what a colleague would say of them."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import allennlp_clip
from allennlp_clip import Pipeline, ReportError, attach
from allennlp_clip.frameworks import token_text
from tests.callbacks.test_wrappers import start, train
from tests.support.logs import ROOT, clip_report, write_log

RECORDED = ROOT.parent / "shared" / "runs"
TRUTH = json.loads((RECORDED / "truth.json").read_text()) if RECORDED.is_dir() else {}

STEPS = np.arange(1, 401)
NOISE = np.random.RandomState(0).lognormal(0, 0.08, 400)
FALLING = (0.4 + 2.4 * np.exp(-STEPS / 40)) * NOISE
WARM_UP = 0.1 * np.minimum(STEPS / 300, 1)
DYING = np.where(STEPS > 45, 9 * NOISE, FALLING)
CLIMBING = 0.5 * 60 ** (STEPS / 400)


def codes(report):
    return [finding["code"] for finding in report.findings]


def says_change_nothing(report):
    return "change nothing" in report.recommendation.text.lower()


def hugging_face(folder, every=5, checkpoints=(), **figures):
    """As the Trainer writes it: means over `every` steps, rounded."""
    history = []
    for end in range(every, 401, every):
        own = {name: float(np.mean(values[end - every : end])) for name, values in figures.items()}
        history.append({"step": end, **own, "loss": round(own["loss"], 4)})
    for step in checkpoints or [400]:
        place = folder / f"checkpoint-{step}" if checkpoints else folder
        place.mkdir(parents=True, exist_ok=True)
        known = [each for each in history if each["step"] <= step]
        state = {"global_step": step, "max_steps": 400, "log_history": known}
        (place / "trainer_state.json").write_text(json.dumps(state))
    return folder


def lightning(folder, **figures):
    folder.mkdir(parents=True)
    with open(folder / "metrics.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["epoch", "step", *figures])
        writer.writeheader()
        for step in range(9, 400, 10):
            for name, values in figures.items():
                writer.writerow({"epoch": 0, "step": step, name: values[step]})
    return folder


@pytest.mark.parametrize("name", TRUTH)
def test_recorded_runs(name):
    truth, report = TRUTH[name], allennlp_clip.report(RECORDED / name)
    assert truth["failed"] in (None, report.outcome in ("diverged", "dead"))
    assert "finding" not in truth or truth["finding"] in codes(report)
    if "suspects" in truth:
        assert all(truth["suspects"] in each["text"] for each in report.suspects)
    elif truth["failed"] is False:
        assert not report.suspects and report.recommendation.block is None


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("shift", [0, -40])
def test_a_summed_loss_that_swings_is_healthy(tmp_path, seed, shift):
    lengths = np.exp(np.random.RandomState(seed).uniform(0, math.log(25), 400))
    run = write_log(tmp_path / "run", [1.0, 1.1] * 200, losses=(FALLING * lengths + shift).tolist())
    assert allennlp_clip.report(run).outcome == "finished"


@pytest.mark.parametrize(
    "figures, outcome, found",
    [
        ({"loss": FALLING}, "finished", []),
        ({"loss": FALLING - 3}, "finished", []),
        ({"loss": 2.3 * NOISE**0.5}, "finished", ["not_learning"]),
        ({"loss": FALLING, "grad_norm": 0 * STEPS}, "finished", []),
        ({"loss": 2.3 * NOISE, "grad_norm": 0 * STEPS}, "finished", ["not_learning"]),
        (
            {"loss": np.where(STEPS < 250, 1e11 * 0.8**STEPS + 0.03, 1e7) * NOISE},
            "diverged",
            ["diverged"],
        ),
        ({"loss": CLIMBING * NOISE, "eval_loss": CLIMBING}, "diverged", ["diverged"]),
        ({"loss": 5 * NOISE, "eval_loss": 5 - STEPS / 1e6}, "finished", ["not_learning"]),
        ({"loss": (2.4 + 1e4 * 0.6**STEPS) * NOISE}, "finished", ["cannot_judge"]),
        (
            {"loss": np.interp(STEPS, [5, 15, 60], [4, 11, 2.6]) * NOISE},
            "finished",
            ["cannot_judge"],
        ),
        ({"loss": 0.693 - STEPS / 17_000}, "finished", ["not_learning"]),
        ({"loss": FALLING, "eval_accuracy": 0.159 + 0 * STEPS}, "dead", ["dead"]),
        ({"loss": FALLING, "eval_accuracy": 15.9 + 0 * STEPS}, "dead", ["dead"]),
        (
            {"loss": np.interp(STEPS, [5, 30, 50, 200], [2.9, 1.5, 4, 2.6]) * NOISE},
            "diverged",
            ["diverged"],
        ),
        (
            {"loss": np.interp(STEPS, [5, 30, 50, 200], [2.9, 1.5, 4, 0.6]) * NOISE},
            "finished",
            [],
        ),
        ({"loss": (4e5 * 0.97**STEPS + 8) * NOISE}, "finished", ["cannot_judge"]),
        ({"loss": np.interp(STEPS, [5, 60, 400], [900, 400, 150]) * NOISE}, "finished", []),
        ({"loss": (3.5 - STEPS / 2500) * NOISE[::-1] ** 4}, "finished", ["cannot_judge"]),
        (
            {"loss": 3.5 * NOISE[::-1] ** 4, "eval_loss": 3.5 + 0 * STEPS},
            "finished",
            ["not_learning"],
        ),
        ({"loss": FALLING, "reward": STEPS * math.nan}, "dead", ["dead"]),
        (
            {"loss": 0.09 * 0.9936**STEPS, "eval_loss": 0.7 + STEPS / 444},
            "finished",
            ["overfitting"],
        ),
        (
            {"loss": FALLING, "eval_loss": 0.7 + STEPS / 444, "eval_f1": 0.7 + STEPS / 2000},
            "finished",
            [],
        ),
        (
            {"loss": FALLING, "eval_loss": 0.7 + STEPS / 444, "eval_f1": 0.99 + 0 * STEPS},
            "finished",
            [],
        ),
        (
            {"loss": FALLING, "eval_loss": 0.7 + STEPS / 444, "eval_f1": 0.9 - STEPS / 20_000},
            "finished",
            ["overfitting"],
        ),
        ({"loss": 5 * NOISE, "eval_loss": 5.035 - STEPS / 4000}, "finished", []),
        (
            {"loss": np.where(abs(STEPS - 150) < 20, 9, 1.5 - STEPS / 2500) * NOISE},
            "finished",
            [],
        ),
        (
            {"loss": np.interp(STEPS, [0, 30, 150], [0.7, 0.55, 1.3]) * NOISE},
            "diverged",
            ["diverged"],
        ),
        ({"loss": DYING}, "diverged", ["diverged"]),
        (
            {"loss": DYING, "learning_rate": WARM_UP},
            "diverged",
            ["diverged", "learning_rate_too_high"],
        ),
        ({"loss": np.where(abs(STEPS - 200) < 15, 5, FALLING)}, "finished", []),
        (
            {"loss": FALLING + np.maximum(0, STEPS - 200) / 370, "learning_rate": 0.1 + 0 * STEPS},
            "finished",
            ["cannot_judge"],
        ),
        ({"loss": np.where(STEPS > 200, 1.1 * NOISE, FALLING)}, "finished", ["setback"]),
        ({"loss": (2.5 + 0.8**STEPS) * NOISE**0.2}, "finished", ["cannot_judge"]),
        ({"loss": STEPS // 20 / 400 * NOISE}, "finished", ["cannot_judge"]),
        ({"loss": STEPS / 400 * NOISE, "reward": 3 - FALLING}, "finished", []),
        ({"loss": FALLING, "reward": 3 - DYING}, "diverged", ["diverged"]),
        (
            {"loss": FALLING - STEPS / 2000, "eval_loss": FALLING / NOISE + STEPS / 500},
            "finished",
            ["overfitting"],
        ),
        (
            {"loss": np.where(STEPS > 200, 2.5 * NOISE, FALLING), "eval_accuracy": STEPS / 500},
            "finished",
            [],
        ),
        ({"loss": 2.5 * NOISE, "eval_accuracy": 0.189 + 0 * STEPS}, "dead", ["dead"]),
    ],
)
def test_each_kind_of_run(tmp_path, figures, outcome, found):
    report = allennlp_clip.report(hugging_face(tmp_path, **figures))
    assert (report.outcome, codes(report)) == (outcome, found)
    assert says_change_nothing(report) == (report.verdict["word"] == "healthy") == (not found)


@pytest.mark.parametrize("height", [3, 100])
@pytest.mark.parametrize("loss, has_learnt", [(2.3 * NOISE, False), (FALLING, True)])
def test_coming_down_from_a_spike_is_not_learning(tmp_path, height, loss, has_learnt):
    spike = np.where(STEPS > 25, 2.3 * height ** (1 - STEPS / 300) * (STEPS < 260), 0)
    report = allennlp_clip.report(hugging_face(tmp_path, loss=np.maximum(loss, spike * NOISE)))
    assert says_change_nothing(report) == has_learnt


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("end, outcome", [(1.1, "dead"), (0.2, "finished")])
def test_one_hard_first_batch_does_not_make_a_recovery(tmp_path, seed, end, outcome):
    """The loss explodes, and then sinks either to its untrained level or far below it."""
    level = np.exp(np.interp(STEPS, [20, 70, 385], np.log([1.1, 300, end])))
    losses = [2.4, *(level * np.random.RandomState(seed).lognormal(0, 0.4, 400))[1:].tolist()]
    report = allennlp_clip.report(write_log(tmp_path / "run", [1.0, 1.1] * 200, losses=losses))
    assert report.outcome == outcome


def test_the_checkpoint_is_from_before_the_trouble_and_the_advice_is_python(tmp_path):
    run = hugging_face(tmp_path, checkpoints=[20, 40, 60], loss=DYING, learning_rate=WARM_UP)
    for given in (run, run / "checkpoint-60", run / "checkpoint-60" / "trainer_state.json"):
        report = allennlp_clip.report(given)
        assert (report.trouble_step, Path(report.recommendation.checkpoint).name) == (
            46,
            "checkpoint-40",
        )
    assert 0.002 < report.recommendation.block["max_learning_rate"] <= WARM_UP[44]
    assert "resume_from_checkpoint=" in str(report) and "gradient_clipper:" not in str(report)


def test_a_slide_is_dated_where_it_began(tmp_path):
    slide = FALLING * np.exp(np.maximum(0, STEPS - 200) / 60) * np.where(STEPS > 370, 1e6, 1)
    assert 180 < allennlp_clip.report(hugging_face(tmp_path, loss=slide)).trouble_step < 225


@pytest.mark.slow
def test_lightnings_root_folder_and_a_resume_that_repeats_steps(tmp_path):
    lightning(tmp_path / "lightning_logs" / "version_2", train_loss=FALLING)
    dead = lightning(
        tmp_path / "lightning_logs" / "version_10", train_loss_step=DYING, **{"lr-AdamW": WARM_UP}
    )
    (dead / "checkpoints").mkdir()
    (dead / "checkpoints" / "epoch=0-step=30.ckpt").touch()
    report = allennlp_clip.report(tmp_path)
    assert [each["outcome"] for each in report.runs] == ["unfinished", "diverged"]
    assert (
        "ckpt_path=" in report.recommendation.python
        and "step=30" in report.recommendation.checkpoint
    )
    with open(dead / "metrics.csv", "a") as file:
        file.writelines(f"0,{step},{FALLING[step]},0.001\n" for step in range(39, 400, 10))
    assert allennlp_clip.report(dead).trouble_step is None


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\r\n", b"\n") + b"\n0,4", None),
        (lambda data: data.decode().encode("utf-16"), None),
        (lambda data: data.replace(b"epoch,step,train_loss", b"a,b,c"), "no column 'step'"),
        (lambda data: data.replace(b",19,", b",x,"), "line 3: step is 'x'"),
    ],
)
def test_a_csv_that_was_saved_again(tmp_path, change, message):
    path = lightning(tmp_path / "run", train_loss=FALLING) / "metrics.csv"
    expected = str(allennlp_clip.report(path))
    path.write_bytes(change(path.read_bytes()))
    if message is None:
        assert str(allennlp_clip.report(path)) == expected
    else:
        with pytest.raises(ReportError, match=message):
            allennlp_clip.report(path)


def test_a_frameworks_file_that_is_damaged_costs_only_itself(tmp_path):
    run = write_log(tmp_path / "run", NOISE.tolist(), rule="monitor", losses=FALLING.tolist())
    (run / "metrics.json").rename(run / "trainer_state.json")
    assert codes(allennlp_clip.report(run)) == ["cannot_judge", "unreadable"]


@pytest.mark.slow
def test_tensorboards_events_and_a_metric_by_name(tmp_path, capsys):
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(tmp_path))
    for step in STEPS.tolist():
        figures = {"Loss/train": FALLING[step - 1], "game/score": 10 - DYING[step - 1]}
        values = [summary_pb2.Summary.Value(tag=k, simple_value=v) for k, v in figures.items()]
        writer.add_event(event_pb2.Event(step=step, summary=summary_pb2.Summary(value=values)))
    writer.close()
    assert says_change_nothing(allennlp_clip.report(tmp_path))
    assert allennlp_clip.report(tmp_path, metric="+game/score").outcome == "diverged"
    with pytest.raises(SystemExit):
        clip_report(tmp_path, "--metric", "-cost")
    assert "has only: Loss/train, game/score" in capsys.readouterr().err


def ours(folder, losses, gradients=None, block="monitor", saved=None):
    model, optimizer = start()
    clipping = attach(
        {"type": block, "max_consecutive_skips": 30}, model, optimizer, log_dir=folder
    )
    saved and optimizer.load_state_dict(saved)
    for i, loss in enumerate(losses):
        clipping.observe(loss)
        train(model, optimizer, gradient=(gradients or NOISE.tolist())[i : i + 1] * 2)
    clipping.close()
    return optimizer.state_dict()


def test_gradients_that_turn_nan_under_a_finite_loss(tmp_path):
    with pytest.raises(allennlp_clip.NonFiniteGradientError):
        ours(tmp_path, FALLING, [*NOISE[:20], *[math.nan] * 99])
    report = allennlp_clip.report(tmp_path)
    assert (report.trouble_step, report.recommendation.block) == (21, None)
    assert "near 'weight'" in report.recommendation.text


def test_a_run_that_explodes_at_once_and_then_falls_has_not_learnt(tmp_path):
    swings = np.random.default_rng(0).normal(0, 3, 90)
    losses = 10 ** (np.linspace(25, 3, 90) + swings * np.linspace(1, 0.2, 90))
    ours(tmp_path, [2.3, *losses.tolist()])
    report = allennlp_clip.report(tmp_path)
    assert report.outcome == "diverged" and report.trouble_step <= 2


def test_labels_that_are_all_masked(tmp_path):
    with pytest.raises(allennlp_clip.NonFiniteGradientError):
        ours(tmp_path, [math.nan] * 99, [0.0] * 99, "auto")
    report = allennlp_clip.report(tmp_path)
    assert report.outcome == "dead" and "labels" in report.recommendation.text
    assert report.recommendation.block is None


def test_a_resume_that_loses_the_weights(tmp_path):
    ours(tmp_path, FALLING[:15], saved=ours(tmp_path, FALLING[:300]))
    report = allennlp_clip.report(tmp_path)
    assert "jump_on_resume" in codes(report) and report.trouble_step is None


def test_clipping_that_came_first(tmp_path):
    ours(tmp_path, FALLING, [0.5 / 2**0.5] * 400)
    assert codes(allennlp_clip.report(tmp_path)) == ["clipped_upstream"]


def test_every_optimizer_is_reported(tmp_path):
    ours(tmp_path, FALLING)
    ours(tmp_path / "optimizer_1", FALLING, [1.0, math.nan, 1.1, math.nan] * 100)
    first, second = allennlp_clip.report(tmp_path).runs
    assert (first["skipped_steps"], second["skipped_steps"]) == (0, 200)
    assert "non-finite" in second["recommendation"]["text"]


@pytest.mark.parametrize("bad", [0, 12])
@pytest.mark.parametrize("seed", range(3))
def test_suspects_are_what_frequency_and_length_do_not_explain(tmp_path, bad, seed):
    chance, (model, optimizer) = np.random.RandomState(seed), start()
    texts = [" ".join(f"w{n}" for n in chance.zipf(1.5, chance.randint(2, 20))) for _ in range(900)]
    texts[:bad] = [f"see http {text}" for text in texts[:bad]]
    texts += ["Thanks"] * 60
    pipeline = Pipeline(
        {"type": "monitor", "log_examples": True},
        tmp_path,
        lambda batch: [texts[i] for i in batch["id"]],
    )
    for epoch in range(4):
        for ids in chance.permutation(len(texts)).reshape(-1, 8):
            size = math.nan if (ids < bad).any() else chance.lognormal(0, 0.9)
            model.weight.grad = torch.full((2,), size)
            pipeline.observe(batch={"id": ids})
            pipeline.clip(model, optimizer, log={"epoch": epoch})
    report = allennlp_clip.report(tmp_path)
    assert sorted(each["id"] for each in report.suspects if each["stands_out"]) == list(range(bad))
    assert ("all contain 'http'" in " ".join(str(report).split())) == bool(bad)


class Spelling:
    def decode(self, ids, skip_special_tokens):
        return "".join(map(chr, ids))


def ids(*rows):
    return torch.tensor([list(map(ord, row)) for row in rows])


@pytest.mark.parametrize(
    "batch, texts",
    [
        (
            {"input_ids": ids("abcde"), "position_ids": torch.tensor([[0, 1, 0, 1, 2]])},
            ["ab", "cde"],
        ),
        ({"input_ids": ids("abcde"), "cu_seq_lens_q": torch.tensor([0, 3, 5])}, ["abc", "de"]),
        (
            {
                "anchor_input_ids": ids("ab", "c_"),
                "anchor_attention_mask": torch.tensor([[1, 1], [1, 0]]),
                "positive_input_ids": ids("x", "y"),
            },
            ["ab | x", "c | y"],
        ),
        (
            {
                "prompt_ids": ids("_q"),
                "prompt_mask": torch.tensor([[0, 1]]),
                "completion_ids": ids("a"),
            },
            ["q | a"],
        ),
    ],
)
def test_packed_and_paired_batches_are_split_into_examples(batch, texts):
    assert token_text.decode(Spelling(), batch) == texts


def test_it_shows_itself_in_a_notebook(tmp_path):
    page = allennlp_clip.report(hugging_face(tmp_path / "<b>", loss=DYING))._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "data:image/png;base64,iVBOR" in page


def test_weights_that_are_frozen_midway_are_dated(tmp_path):
    losses = [*FALLING[:40], *(FALLING[39] * NOISE[40:])]
    ours(tmp_path, losses, [*NOISE[:40], *[0.0] * 360])
    report = allennlp_clip.report(tmp_path)
    assert "not_learning" in codes(report) and "since step 41" in report.verdict["text"]


def test_a_model_that_is_made_worse_is_not_blamed_on_the_rate_without_proof(tmp_path):
    figures = {"loss": 5 * NOISE, "eval_loss": 5.04 + STEPS / 2200}
    report = allennlp_clip.report(
        hugging_face(tmp_path, **figures, learning_rate=0 * STEPS + 0.006)
    )
    assert codes(report) == ["not_learning"] and report.recommendation.learning_rate is None


def test_the_advised_block_keeps_the_users_other_settings(tmp_path):
    block = {"type": "auto", "max_update": None, "max_learning_rate": 0.5, "on_nonfinite": "error"}
    run = write_log(tmp_path / "a\u3000run", NOISE.tolist(), rule=block, losses=DYING.tolist())
    report = allennlp_clip.report(run)
    assert report.recommendation.block.items() >= block.items() and str(run) in str(report)


def test_the_carriers_of_a_word_that_is_in_every_nan_batch_come_first(tmp_path):
    chance, (model, optimizer) = np.random.RandomState(0), start()
    texts = [" ".join(f"w{n}" for n in chance.zipf(1.5, 12)) for _ in range(2080)]
    texts[:18] = [f"{text} rare" for text in texts[:18]]
    order = np.arange(2080).reshape(16, -1).T.copy()
    order[:7, 1], order[11:18, 0] = order[11:18, 0].copy(), order[:7, 1].copy()
    pipeline = Pipeline({"type": "monitor", "log_examples": True}, tmp_path)
    for ids in chance.permutation(order):
        model.weight.grad = torch.full((2,), math.nan if (ids < 18).any() else 1.0)
        pipeline.observe(math.nan if (ids < 18).any() else 1.0, [texts[i] for i in ids])
        pipeline.clip(model, optimizer)
    assert all("rare" in each["text"] for each in allennlp_clip.report(tmp_path).suspects[:18])


def test_the_verdict_on_a_collapse_stays_as_the_log_grows(tmp_path):
    ours(tmp_path, [2.8, *(2.5 * NOISE[:199])])
    path = tmp_path / "gradient_clipping.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    for end in range(80, 200, 7):
        known = [{**each, "median_norm": 1e-9 if each["step"] > 5 else 0.1} for each in lines[:end]]
        path.write_text("".join(json.dumps(each) + "\n" for each in known))
        assert allennlp_clip.report(tmp_path).outcome == "dead", end


def test_coming_down_from_an_explosion_is_no_progress(tmp_path):
    losses = np.interp(STEPS, [5, 30, 400], [14, 400, 45]) * NOISE
    assert allennlp_clip.report(hugging_face(tmp_path, loss=losses)).outcome in ("dead", "diverged")
