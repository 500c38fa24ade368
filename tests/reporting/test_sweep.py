"""Several runs at a glance."""

import json

import numpy as np
import pytest

import allennlp_clip
from tests.diagnosis.test_verdicts import DYING, FALLING, STEPS, hugging_face
from tests.support.logs import write_log


def sweep(folder, floors):
    """A run for each rate. One with no floor to its loss dies."""
    for rate, floor in floors.items():
        loss = DYING if floor is None else FALLING + floor
        figures = {"loss": loss, "eval_loss": loss.round(1), "learning_rate": rate + 0 * STEPS}
        hugging_face(
            folder / f"a-very-long-name-for-one-run-of-the-sweep-{rate}{'_' * 60}", **figures
        )
    return allennlp_clip.report(folder)


def test_one_row_for_each_run_and_the_rate_to_take(tmp_path):
    report = sweep(tmp_path, {1e-5: 0.5, 1e-4: 0.2, 1e-3: 0.3, 1e-2: None})
    lines = str(report).splitlines()
    assert max(map(len, lines)) <= 100
    assert lines[0].split() == ["run", "learning_rate", "verdict", "best", "loss", "broke", "at"]
    rows = {line.split()[1]: line.split()[2::2] for line in lines[1:5]}
    assert list(map(float, rows)) == [1e-5, 1e-4, 1e-3, 1e-2]
    assert rows["0.01"] == ["diverged", "46"] and rows["0.0001"] == ["healthy", "-"]
    assert (report.sweep["learning_rate"], report.sweep["is_at_edge"]) == (1e-4, False)
    assert report.runs == allennlp_clip.report([each["run"] for each in report.runs]).runs

    curves, by_rate = report.figure().axes
    assert len(curves.lines) == 4 and by_rate.get_xscale() == "log"
    points = {line.get_xdata()[0]: line.get_ydata()[0] for line in by_rate.lines}
    assert min(points, key=points.get) == 1e-4 and np.isfinite(list(points.values())).all()


def test_a_curve_that_is_off_the_scale_is_still_in_the_picture(tmp_path):
    hugging_face(tmp_path / "well", loss=FALLING)
    hugging_face(tmp_path / "wrecked", loss=1e12 * DYING)
    curves = allennlp_clip.report(tmp_path).figure().axes[0]
    bottom, top = curves.get_ylim()
    assert top < 1e6 and len(curves.lines) == 2
    assert all(bottom <= y <= top for line in curves.lines for y in line.get_ydata())


def test_a_failed_run_is_drawn_below_the_scores(tmp_path):
    for rate, loss, score in [(1e-3, FALLING, 0.5 + STEPS / 1000), (1e-1, DYING, 0.1 + 0 * STEPS)]:
        figures = {"loss": loss, "eval_accuracy": score, "learning_rate": rate + 0 * STEPS}
        hugging_face(tmp_path / str(rate), **figures)
    figure = allennlp_clip.report(tmp_path).figure()
    figure.draw_without_rendering()
    heights = {
        line.get_marker(): line.get_transform().transform(line.get_xydata())[0, 1]
        for line in figure.axes[1].lines
    }
    assert heights["x"] < heights["o"]


@pytest.mark.parametrize(
    "floors, said",
    [
        ({1e-4: 0.5, 1e-3: 0.2}, "highest of the sweep, so try 0.003"),
        ({3e-4: 0.2, 1e-3: None}, "lowest of the sweep, so try 0.0001"),
        ({1e-2: None, 1e-1: None}, "No rate has worked. Try 0.001"),
    ],
)
def test_a_best_rate_at_the_edge(tmp_path, floors, said):
    assert said in sweep(tmp_path, floors).sweep["text"]


def test_runs_that_differ_in_more_than_their_rate_get_no_rate(tmp_path):
    for rate, max_norm in [(0.1, 1), (0.01, 2)]:
        write_log(tmp_path / str(rate), [0.5] * 400, losses=FALLING.tolist())
        path = tmp_path / str(rate) / "gradient_clipping.jsonl"
        lines = [
            {**json.loads(line), "learning_rate": rate} for line in path.read_text().splitlines()
        ]
        lines[0]["clipper"] = {"type": "norm", "max_norm": max_norm}
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    report = allennlp_clip.report(tmp_path)
    assert {each["learning_rate"] for each in report.runs} == {0.1, 0.01} and report.sweep is None
