"""`adagc`, `skip_spikes`, `schedule`, and adaptive rules whose norms change for good."""

import numpy as np
import pytest
import torch
from pytest import approx

from allennlp_clip import History
from tests.rules.test_saving import through_a_file
from tests.support.tensors import NORM, VALUE, build, feed, named, parameter

CHANCE = np.random.RandomState(0)


def near(level, count):
    return (level * np.random.RandomState(count).lognormal(0, 0.1, count)).tolist()


def kept(results):
    return np.median([result.norm_after / result.norm for result in results])


@pytest.mark.parametrize("resume_at", [3, 5, 12])
def test_adagc_matches_float64_across_a_resume(resume_at):
    block, gamma = {"type": "adagc", "warmup_steps": 5, "beta": 0.9}, np.full(3, np.inf)
    clipper, chance = build(block), np.random.RandomState(0)
    for step in range(1, 30):
        gradients = chance.randn(3, 4) * chance.lognormal(-1, 1, (3, 1))
        norms = np.linalg.norm(gradients, axis=1)
        if step <= 5:
            after = norms * min(1, 1 / np.linalg.norm(norms))
            gamma = np.minimum(gamma, after)
        else:
            after = np.minimum(norms, 1.04 * gamma)
            gamma = 0.9 * gamma + 0.1 * after
        parameters = [parameter(torch.tensor(row)) for row in gradients]
        clipper(named(*parameters))
        got = np.stack([p.grad.numpy() for p in parameters])
        np.testing.assert_allclose(got, gradients * (after / norms)[:, None], rtol=1e-12)
        if step == resume_at:
            saved, clipper = through_a_file(clipper.state_dict())[0], build(block)
            clipper.load_state_dict(saved)


def test_adagc_does_not_lock_a_tensor_that_starts_at_zero():
    clipper = build({"type": "adagc", "warmup_steps": 2})
    for value in (0.0, 0.0, 0.0, 0.5):
        late = parameter([value])
        clipper(named(parameter([0.1]), late))
    assert late.grad.item() == 0.5


def test_skip_spikes_matches_numpy():
    norms = np.random.RandomState(0).lognormal(0, 1.5, 300).tolist()
    results = feed(build({"type": "skip_spikes", "history_size": 20}), norms)
    expected = [i >= 10 and n > 10 * np.median(norms[:i][-20:]) for i, n in enumerate(norms)]
    assert [result.skipped for result in results] == expected and 5 < sum(expected) < 50
    assert not any(result.clipped for result in results)


@pytest.mark.parametrize("size", [8, 128, 5000])
def test_skip_spikes_follows_a_lasting_rise_and_never_stops_a_run(size):
    clipper = build({"type": "skip_spikes", "history_size": size, "max_consecutive_skips": 0})
    skipped = [result.skipped for result in feed(clipper, near(1, 500) + near(100, 100))]
    assert skipped[500] and not any(skipped[532:])


def test_a_schedule_counts_skipped_steps_and_resumes():
    block = {
        "type": "schedule",
        "phases": [[1, NORM], [3, "monitor"], [5, {**VALUE, "clip_value": 2}]],
    }
    first, second = build(block), build(block)
    results = feed(first, [5, float("nan"), 5])
    second.load_state_dict(first.state_dict())
    results += feed(second, [5, 5])
    assert [result.threshold for result in results] == [1, None, None, None, 2]


def test_zclip_follows_a_lasting_rise_unless_it_is_as_published(caplog):
    norms = near(0.05, 500) + near(0.5, 300)
    assert kept(feed(build({"type": "zclip"}), norms)[-200:]) == 1
    assert caplog.text.count("follows the new level") == 1
    assert kept(feed(build({"type": "zclip", "as_published": True}), norms)[-200:]) < 0.12


@pytest.mark.parametrize("scale", [1e-7, 1e-20, 1e9])
def test_zclip_clips_alike_at_any_scale(scale):
    norms = np.array([*near(1, 100), 20])
    base, other = (feed(build({"type": "zclip", "max_norm": None}), norms * s) for s in (1, scale))
    assert other[-1].clipped and other[-1].threshold / scale == approx(base[-1].threshold, rel=1e-4)


def test_zclips_threshold_is_where_it_would_have_clipped():
    def last(norm):
        return feed(build({"type": "zclip", "max_norm": None}), [*near(1, 100), norm])[-1]

    threshold = last(1).threshold
    assert not last(threshold * 0.9999).clipped and last(threshold * 1.0001).clipped


@pytest.mark.parametrize(
    "block, norms, fix",
    [
        ({"type": "autoclip"}, [1e-9, 0.5, 0.5, 0.5, 0.5] * 40, "min_norm"),
        ({"type": "autoclip", "scope": "layer"}, near(0.01, 100) + near(1, 100), "history_size"),
        ({"type": "chain", "clippers": [VALUE, "autoclip"]}, [1e-9, 0.5, 0.5] * 60, "min_norm"),
        ({"type": "zclip"}, near(100, 200), "max_norm"),
        ({"type": "adagc", "warmup_steps": 5}, [1e-9, *near(0.5, 200)], "relative_threshold"),
        ({"type": "agc"}, near(5, 200), "clip_factor"),
    ],
)
def test_a_collapsed_threshold_gets_one_warning_with_the_fix(caplog, block, norms, fix):
    feed(build(block), norms)
    (message,) = [text for text in caplog.messages if "collapsed" in text]
    assert fix in message


@pytest.mark.parametrize("block", ["autoclip", "zclip", "adagc", {**NORM, "max_norm": 1e-6}])
def test_spikes_and_fixed_limits_are_no_collapse(caplog, block):
    feed(
        build(block if isinstance(block, dict) else {"type": block}), [0.5, 0.4, 0.6, 0.5, 900] * 60
    )
    assert "collapsed" not in caplog.text


@pytest.mark.parametrize("size", [None, 5, 17_000])
def test_a_history_of_any_length_matches_numpy_also_after_rolling_back(size):
    values, history = CHANCE.rand(40_000), History(size)
    for value in values.tolist():
        history.add(value)
    history.mark()
    for value in (7.0, 8.0):
        history.add(value)
    history.roll_back()
    expected = values[-(size or len(values)) :]
    assert list(history.values) == expected.tolist() and history.added == len(values)
    assert history.percentile(37) == approx(np.percentile(expected, 37), rel=1e-12)


SERIES = {
    "rising": lambda: np.arange(3000) + 50 * CHANCE.rand(3000),
    "falling": lambda: 1 / np.arange(1, 3001),
    "few values": lambda: CHANCE.randint(1, 4, 3000).astype(float),
    "constant": lambda: np.ones(3000),
    "jumping": lambda: np.repeat([1, 1e6, 1e-6], 1000) * CHANCE.rand(3000),
}


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize("percents", [[0], [10], [100], [5, 50, 99.5]], ids=str)
@pytest.mark.parametrize("size", [None, 1, 700])
def test_a_history_follows_norms_that_drift_or_tie(series, percents, size):
    values, history = SERIES[series](), History(size)
    for count, value in enumerate(values.tolist(), 1):
        history.add(value)
        found = list(map(history.percentile, percents))
        if count % 37 == 1:
            expected = np.percentile(values[:count][-(size or count) :], percents)
            assert found == approx(expected.tolist(), rel=1e-12)


def test_an_empty_history_has_no_percentile():
    with pytest.raises(IndexError, match="empty"):
        History().percentile(50)


def test_a_history_ranks_nan_above_every_number():
    history = History(3, [float("nan")] * 3)
    for value in [2.0, float("nan"), 1.0, 5.0, 4.0]:
        history.add(value)
        assert history.percentile(0) == np.nanmin(history.values)
    assert history.percentile(100) == 5
