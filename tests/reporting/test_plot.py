from xml.etree import ElementTree

import numpy as np
import pytest

from allennlp_clip.reporting import plot
from allennlp_clip.reporting.sources import Source
from tests.support.logs import clip_report, write_log
from tests.support.loops import train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "suffix, start", [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("SVG", b"<?xml")]
)
def test_formats_and_awkward_runs(tmp_path, suffix, start):
    logs = [[1.0], [None, None], [0, 0], [1e-300, 1e300, None, 1.0]]
    runs = [write_log(tmp_path / str(i), norms, 0.5) for i, norms in enumerate(logs)]
    clip_report(*runs, "--plot", tmp_path / "new" / f"plot.{suffix}")
    assert (tmp_path / "new" / f"plot.{suffix}").read_bytes().startswith(start)


@pytest.mark.parametrize(
    "target, message", [("plot.gif", ".png"), ("run/metrics.json/a.png", "write")]
)
def test_a_bad_target_is_explained(tmp_path, capsys, target, message):
    with pytest.raises(SystemExit):
        clip_report(write_log(tmp_path / "run", [1.0]), "--plot", tmp_path / target)
    assert message in capsys.readouterr().err


def test_thinning_keeps_spikes_dips_and_lone_marks(tmp_path):
    norms = np.random.RandomState(0).uniform(1, 2, 30000).tolist()
    norms[777], norms[20001], norms[12345] = 500.0, 1e-3, None
    axes = plot.draw(Source(str(write_log(tmp_path / "run", norms, 5.0))).read()).axes[0]
    lines = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert axes.get_yscale() == "log" and len(lines["Norm"]) < 3000
    assert [778, 500] in lines["Norm"] and [20002, 1e-3] in lines["Norm"]
    assert lines["Clipped"] == [[778, 500]]
    assert [step for step, _ in lines["Skipped"]] == [12346]


def test_names_are_plain_text(tmp_path):
    run = write_log(tmp_path / "_$a^$", [1.0, 2.0], name="$\\nope$<b>\x1b")
    clip_report(run, "--plot", tmp_path / "plot.svg")
    text = "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert "_$a^$" in text and "$\\nope$<b>?" in text


def test_a_scoped_rule_shows_a_threshold_and_the_loss_stands_above_it(tmp_path):
    train(
        [{"a": [3], "b": [4]}] * 3, {"type": "norm", "max_norm": 2, "scope": "parameter"}, tmp_path
    )
    loss, norms, *_ = plot.draw(Source(str(tmp_path)).read()).axes
    (line,) = [line for line in norms.lines if line.get_label().startswith("Threshold")]
    assert line.get_ydata().tolist() == [2, 2, 2] and loss.lines[0].get_ydata().tolist() == [
        1,
        1,
        1,
    ]
