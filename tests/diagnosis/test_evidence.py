"""A verdict needs its evidence, a cause needs its proof, and the guard and the report agree."""

import json
import math
import re

import numpy as np
import pytest
import torch
from torch.nn import functional

import allennlp_clip
from allennlp_clip import attach
from allennlp_clip.reporting.advice import RUN_KEYS
from allennlp_clip.rules.config import run_settings
from tests.callbacks.test_wrappers import start, train
from tests.diagnosis.test_verdicts import (
    FALLING,
    NOISE,
    STEPS,
    codes,
    hugging_face,
    says_change_nothing,
)
from tests.support.logs import column

FAILED = "diverged", "dead"
GOOD_LINES = [f"step {step} loss {loss:.4f}" for step, loss in zip(STEPS, FALLING)]


def on_console(folder, lines):
    (folder / "a.log").write_text("\n".join(lines) + "\n")
    return allennlp_clip.report(folder / "a.log")


@pytest.mark.parametrize(
    "ending",
    [
        "FloatingPointError: Loss became infinite or NaN at iteration=401!",
        "Loss is nan, stopping training",
        "Traceback (most recent call last):\n  File 'a.py', line 1\nValueError: nan loss",
    ],
)
def test_a_run_that_stops_for_a_nan_has_failed(tmp_path, ending):
    report = on_console(tmp_path, [*GOOD_LINES, ending])
    assert (report.outcome, report.trouble_step) == ("diverged", 401)


@pytest.mark.parametrize(
    "lines, word",
    [
        (GOOD_LINES, "healthy"),
        ([*GOOD_LINES, "Traceback (most recent call last):", "KeyboardInterrupt"], "healthy"),
        ([*GOOD_LINES, "Traceback (most recent call last):", "OSError: disk full"], "stopped"),
        ([*GOOD_LINES[:200], "step 200 loss nan", *GOOD_LINES[200:]], "NaN losses"),
        ([*GOOD_LINES, "val loss: nan"], "cannot tell"),
        ([*GOOD_LINES, *["step 401 loss: <tensor>"] * 3], "cannot tell"),
    ],
)
def test_healthy_needs_nothing_in_the_log_against_it(tmp_path, lines, word):
    report = on_console(tmp_path, lines)
    assert (report.verdict["word"], says_change_nothing(report)) == (word, word == "healthy")


@pytest.mark.parametrize("norm", [{}, {"grad_norm": 0 * STEPS + 1.4}])
def test_a_trainers_loss_that_drops_to_exactly_0_was_nan(tmp_path, norm):
    dead = hugging_face(tmp_path / "a", loss=np.where(STEPS > 100, 0, 7 * NOISE), **norm)
    fitted = hugging_face(tmp_path / "b", loss=7 * 0.95**STEPS, **norm)
    assert allennlp_clip.report(dead).trouble_step == 101
    assert allennlp_clip.report(fitted).verdict["word"] == "healthy"


@pytest.mark.parametrize("score, word", [(lambda n: 0, "dead"), (lambda n: n / 30, "healthy")])
def test_a_detector_is_judged_by_its_score_and_not_its_warm_up(tmp_path, score, word):
    rows = [
        f"{n},{1 + min(n, 5) / 5},{1 + min(n, 5) / 9},0.5,{score(n)},{0.004 * min(n, 4) / 4}"
        for n in range(1, 13)
    ]
    header = "epoch, train/box_loss, train/cls_loss, metrics/recall(B), metrics/mAP50(B), lr/pg0"
    (tmp_path / "results.csv").write_text("\n".join([header, *rows]) + "\n")
    found = allennlp_clip.report(tmp_path).verdict["word"]
    assert found == word or (word, found) == ("dead", "diverged")


def test_a_loss_that_falls_only_as_the_rate_is_cut_is_not_healthy(tmp_path):
    rate = 20 / 4.0 ** (np.maximum(STEPS - 150, 0) // 50)
    loss = (12 + 6 * (rate / 20) ** 0.3) * NOISE**0.3
    run = hugging_face(tmp_path, loss=loss, eval_loss=2.2 * loss, learning_rate=rate)
    assert "only as the rate was cut" in allennlp_clip.report(run).verdict["text"]


def test_a_language_model_that_ends_above_its_start_has_failed(tmp_path):
    losses = np.interp(STEPS, [0, 60, 150, 250, 400], [12, 45, 12, 20, 20]) * NOISE**0.3
    lines = [f" iteration {n}/ 400 | lm loss: {x:.6E} |" for n, x in zip(STEPS, losses)]
    assert on_console(tmp_path, lines[::10]).outcome in FAILED


@pytest.mark.parametrize("names", ["Loss_D: 0.5 Loss_G", "grpo_loss: 0.5 loss"])
def test_a_loss_that_measures_no_progress_is_known_by_its_name(tmp_path, names):
    rising = np.interp(STEPS, [0, 400], [0.7, 4]) * NOISE
    lines = [f"step {n} {names}: {x:.3f}" for n, x in zip(STEPS, rising)]
    assert "measures no progress" in on_console(tmp_path, lines).verdict["text"]


def test_an_early_explosion_with_a_low_accuracy_is_not_overfitting(tmp_path):
    rows = zip([21590, 26, 32, 16], [14, 30, 25, 41], [0.13, 0.2, 0.16, 0.19])
    lines = [f"epoch {n} loss {a} val_loss {b} val_acc {c}" for n, (a, b, c) in enumerate(rows, 1)]
    assert on_console(tmp_path, lines).outcome in FAILED


def shown(folder, losses, rates=None, norms=None, action="warn"):
    """Shows a block some numbers, whatever the weights do."""
    model, optimizer = start()
    clipping = attach(
        {"type": "monitor", "on_divergence": action}, model, optimizer, log_dir=folder
    )
    for i, loss in enumerate(losses):
        optimizer.param_groups[0]["lr"] = 1e-9 if rates is None else rates[i]
        clipping.observe(float(loss))
        train(model, optimizer, gradient=[1.0 if norms is None else float(norms[i])] * 2)
    clipping.close()


SCENARIOS = {
    "healthy": (FALLING, None),
    "the rate leaps": (np.where(STEPS > 61, 9 * NOISE, FALLING), np.where(STEPS > 60, 1e-6, 1e-9)),
    "a slide": (FALLING * np.exp(np.maximum(0, STEPS - 150) / 50), 1e-9 * 1.01**STEPS),
    "noise": (np.where(STEPS > 200, 2.8 * NOISE, FALLING), None),
    "it passes": (np.where(abs(STEPS - 200) < 40, 9 * NOISE, FALLING), None),
    "nan": (np.where(STEPS > 360, math.nan, FALLING), None),
    "an adversary": (np.linspace(0.7, 3, 400) * NOISE, None),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_report_on_the_first_steps_says_what_the_guard_said(tmp_path, caplog, name):
    shown(tmp_path, *SCENARIOS[name])
    said = re.findall(r"Step (\d+): The run has (?:been )?(\w+) since step (\d+)", caplog.text)
    assert bool(said) == (name not in ("healthy", "an adversary"))
    path = tmp_path / "gradient_clipping.jsonl"
    lines, warned_at = path.read_text().splitlines(keepends=True), int(said[0][0]) if said else 401
    for end in [*range(7, warned_at, 31), warned_at - 1]:
        path.write_text("".join(lines[:end]))
        assert allennlp_clip.report(tmp_path).outcome not in FAILED, end
    for end in range(warned_at, 241 if name == "it passes" else 401, 13):
        path.write_text("".join(lines[:end]))
        report = allennlp_clip.report(tmp_path)
        drift = 0 if end == warned_at else 10  # More steps give a better measure of the noise.
        assert report.outcome == said[0][1], end
        assert abs(report.trouble_step - int(said[0][2])) <= drift, end


def test_a_leap_of_the_rate_is_dated_to_its_own_step(tmp_path):
    shown(tmp_path, *SCENARIOS["the rate leaps"])
    assert allennlp_clip.report(tmp_path).trouble_step == 61


def test_a_loss_that_doubles_as_the_rate_warms_up_is_rolled_back(tmp_path):
    losses = np.interp(STEPS, [20, 100], [1.5, 3]) * NOISE
    shown(tmp_path, losses[:130], 1e-9 * np.minimum(STEPS, 100), action="rollback")
    assert '"rollback":{' in (tmp_path / "gradient_clipping.jsonl").read_text()


@pytest.mark.parametrize(
    "losses, norms",
    [
        ((1.2 + 0.6 * 0.97**STEPS) * NOISE**0.5, np.where(STEPS > 1, 3, 1e5)),
        (3 * 0.97**STEPS * NOISE, 3 * 0.96**STEPS),
    ],
    ids=["a huge first norm", "norms that fall by orders of magnitude"],
)
def test_the_norms_alone_are_no_trouble(tmp_path, caplog, losses, norms):
    shown(tmp_path, losses, norms=norms, action="stop")
    report = allennlp_clip.report(tmp_path)
    assert (report.verdict["word"], codes(report), caplog.messages) == ("healthy", [], [])
    assert len(str(report).splitlines()) <= 7


def classify(folder, bad_steps, steps, action="warn"):
    """Trains a real classifier, with random labels on `bad_steps`. Returns its loss on new data."""
    torch.manual_seed(0)
    teacher = torch.randn(20, 10)
    model = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    block = {"type": "monitor", "on_divergence": action}
    clipping = attach(block, model, optimizer, log_dir=folder)
    for step in range(1, steps + 1):
        x, noise = torch.randn(64, 20), torch.randint(10, (64,))
        loss = functional.cross_entropy(
            model(x), noise if step in bad_steps else (x @ teacher).argmax(1)
        )
        optimizer.zero_grad()
        loss.backward()
        clipping.observe(loss, {"id": [1000 * step + i for i in range(2)]})
        optimizer.step()
    clipping.close()
    x = torch.randn(4000, 20)
    return functional.cross_entropy(model(x), (x @ teacher).argmax(1)).item()


@pytest.mark.parametrize("first", [45, 61, 88])
def test_a_stretch_of_bad_labels_is_named_with_its_examples(tmp_path, first):
    classify(tmp_path, range(first, first + 30), 150)
    report = allennlp_clip.report(tmp_path)
    text = {each["code"]: each["text"] for each in report.findings}["bad_data"]
    named = list(map(int, re.search(r"from step (\d+) to step (\d+)", text).groups()))
    assert named[0] == first and 0 <= named[1] - (first + 29) <= 10
    assert report.suspects[0]["id"] == 1000 * first and str(1000 * first) in str(report)
    assert all(first <= each["id"] // 1000 < first + 30 for each in report.suspects)


def test_labels_that_stay_noise_point_to_the_data(tmp_path):
    classify(tmp_path, range(100, 999), 200)
    report = allennlp_clip.report(tmp_path)
    assert (report.outcome, report.trouble_step) == ("diverged", 100)
    assert "bad_data" in codes(report) and report.recommendation.block is None


@pytest.mark.parametrize("first", [150, 157, 163])
def test_bad_data_that_has_passed_is_undone(tmp_path, first):
    stretch, steps = range(first, first + 35), first + 75
    clean, alone = classify(None, (), steps), classify(None, stretch, steps)
    guarded = classify(tmp_path, stretch, steps, "rollback")
    assert guarded < clean + 0.1 < alone and set(column(tmp_path, "learning_rate_factor")) == {1}


def test_advice_names_no_key_of_a_framework_that_is_not_known(tmp_path):
    rows = zip(STEPS, np.where(STEPS > 100, 90, FALLING), STEPS / 1e4)
    lines = ["epoch,step,loss,lr", *(f"0,{n},{loss},{rate}" for n, loss, rate in rows)]
    (tmp_path / "metrics.csv").write_text("\n".join(lines) + "\n")
    report = allennlp_clip.report(tmp_path)
    assert report.outcome == "diverged" and report.framework is None
    assert not re.search(
        "trainer|block|attach|gradient_clipper|No checkpoint",
        report.verdict["text"] + str(report).partition("Recommendation")[2],
    )
    assert json.dumps(report.runs, allow_nan=False)


def test_the_advice_knows_every_key_of_a_run():
    assert set(RUN_KEYS) == set(run_settings.KEYS)


@pytest.mark.parametrize("end, has_failed", [(2.3, True), (1.0, False)])
def test_a_run_that_its_rate_broke_must_make_up_for_it(end, has_failed):
    losses = np.interp(range(60), [0, 6, 13, 32, 42, 59], [3.2, 1.4, 1.5, 7.5, 2.8, end])
    losses *= np.random.RandomState(0).lognormal(0, 0.12, 60)
    rates = np.interp(range(60), [0, 30, 59], [0.04, 1.5, 0.01])
    rows = [{"step": 5 * i + 5, "loss": losses[i], "lr": rates[i]} for i in range(60)]
    assert (allennlp_clip.report(rows).outcome == "diverged") == has_failed


def test_a_rising_score_does_not_vouch_for_a_loss_that_has_exploded():
    losses = [2.3, *np.geomspace(1e12, 200, 89)]
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    for step, accuracy in [(30, 0.06), (60, 0.45), (90, 0.57)]:
        rows[step - 1]["val_accuracy"] = accuracy
    assert allennlp_clip.report(rows).outcome in ("diverged", "dead")


@pytest.mark.parametrize("accuracy, word", [(0.98, "cannot tell"), (0.5, "not learning")])
def test_a_score_that_is_high_from_its_first_value_is_no_failure(tmp_path, accuracy, word):
    lines = []
    for step, noise in zip(STEPS, NOISE):
        lines.append(f"step {step} loss {0.1 * noise**15:.4f}")
        if step % 100 == 0:
            lines.append(f"val accuracy {accuracy + step / 1e6}")
    assert on_console(tmp_path, lines).verdict["word"] == word


@pytest.mark.parametrize("accuracy, word", [(0.9, "cannot tell"), (1.0, "healthy")])
def test_a_score_that_never_moves_speaks_against_a_falling_loss(tmp_path, accuracy, word):
    lines = [f"{line} val_acc {accuracy}" for line in GOOD_LINES[::10]]
    assert on_console(tmp_path, lines).verdict["word"] == word


@pytest.mark.parametrize(
    "scores, word",
    [
        (0.5 * NOISE**0.2, "cannot tell"),
        (0.9 * NOISE**0.2, "healthy"),
        (0.7 - FALLING / 9, "healthy"),
    ],
    ids=["chance", "high", "rising"],
)
def test_a_score_on_the_training_batches_must_follow_the_loss(tmp_path, scores, word):
    lines = [f"{line} auc {score:.4f}" for line, score in zip(GOOD_LINES, scores)]
    assert on_console(tmp_path, lines).verdict["word"] == word
