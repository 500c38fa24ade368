import io
import tracemalloc
from collections import deque

import numpy as np
import pytest
import torch
from pytest import approx

from allennlp_clip import ConfigurationError, GradientClipper, History, Pipeline, ThresholdClipper
from tests.support.tensors import EVERY_TYPE, build, feed

AUTOCLIP = {"type": "autoclip"}
NESTED = {
    "type": "groups",
    "groups": [[["p0"], {"type": "chain", "clippers": [{"type": "zclip"}, AUTOCLIP]}]],
}


@GradientClipper.register("test_last_norm")
class LastNorm(ThresholdClipper):
    def __init__(self, factor: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def threshold(self, norm, state):
        last, state["last"] = state.get("last"), np.float64(norm)
        return last and self.factor * last


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file), len(file.getvalue())


@pytest.mark.parametrize("split", [0, 3, 40])
@pytest.mark.parametrize(
    "block",
    [
        *EVERY_TYPE.values(),
        NESTED,
        {**AUTOCLIP, "history_size": 5, "warmup_steps": 7, "scope": "layer"},
        {"type": "test_last_norm", "factor": 2, "scope": "module"},
    ],
)
def test_a_restored_clipper_goes_on_exactly(block, split):
    norms = np.random.RandomState(0).lognormal(-1, 1, 60).tolist()
    first, second = build(block), build(block)
    feed(first, norms[:split])
    state = first.state_dict()
    expected = feed(first, norms[split:])  # Must not reach into `state`.
    second.load_state_dict(through_a_file(state)[0])
    assert feed(second, norms[split:]) == expected


def test_a_resumed_history():
    first, second = build(AUTOCLIP), build(AUTOCLIP)
    feed(first, [1, 2, 3])
    second.load_state_dict(first.state_dict())
    assert feed(second, [100])[0].threshold == approx(1.3)


def test_a_norm_takes_eight_bytes_in_base64():
    clipper = build(AUTOCLIP)
    feed(clipper, [1])
    before = through_a_file(clipper.state_dict())[1]
    feed(clipper, range(1, 2001))
    assert through_a_file(clipper.state_dict())[1] - before == approx(16000 * 4 / 3, abs=128)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda s: s.update(format_version=3), "newer.*Upgrade"),
        (lambda s: s.pop("format_version"), "no valid format_version"),
        (lambda s: s.pop("rule"), "damaged"),
        (lambda s: edit(s, '"groups"', '"norm"'), "'norm'.*'groups'"),
        (lambda s: edit(s, "p0", "p1"), "regexes"),
        (lambda s: edit(last_link(s), ':"global"', ':"layer"'), r"clippers\[1\].*scope is 'layer'"),
        (lambda s: edit(last_link(s), "2.0", "1.0"), "norm_type"),
        (lambda s: edit(last_link(s), "AAAAAAAA4D8", "AAAAAAAA+H8"), "damaged"),  # 0.5 to NaN.
        (lambda s: edit(last_link(s), "}}", ""), "damaged"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_changes_nothing(damage, message):
    other, clipper, twin = build(NESTED), build(NESTED), build(NESTED)
    feed(other, [0.5] * 30)
    state = other.state_dict()
    damage(state)
    feed(clipper, [0.1, 0.2])
    feed(twin, [0.1, 0.2])
    with pytest.raises(ConfigurationError, match=message):
        clipper.load_state_dict(state)
    assert feed(clipper, [0.9] * 30) == feed(twin, [0.9] * 30)


def last_link(state):
    return state["inner_rules"]["groups[0]"]["inner_rules"]["clippers[1]"]


def edit(state, old, new):
    assert old in state["rule"]
    state["rule"] = state["rule"].replace(old, new)


def test_a_rule_of_ones_own_gets_its_arguments_checked():
    with pytest.raises(ConfigurationError, match="'factor' is \"two\", but must be of type float"):
        build({"type": "test_last_norm", "factor": "two"})


@pytest.mark.parametrize("limit", [0, -1, float("nan"), True, "1"])
def test_a_rule_that_returns_a_bad_limit_is_an_error(limit):
    class Bad(ThresholdClipper):
        def threshold(self, norm, state):
            return limit

    with pytest.raises(ValueError, match=r"Bad\.threshold"):
        feed(Bad(), [1])


def test_state_that_would_not_load_is_refused_on_the_first_step():
    class Queue(ThresholdClipper):
        def threshold(self, norm, state):
            state["seen"] = deque()

    with pytest.raises(TypeError, match=r"'seen'.*deque"):
        feed(Queue(), [1])


def test_a_rule_that_keeps_history_on_itself_is_warned(caplog):
    class Forgetful(ThresholdClipper):
        def __init__(self):
            super().__init__()
            self.seen = []

        def threshold(self, norm, state):
            self.seen.append(norm)

    feed(LastNorm(), [1, 2])
    assert not caplog.text
    feed(Forgetful(), [1, 2])
    assert caplog.text.count("self.seen") == 1


def test_loading_a_long_history_takes_little_more_memory_than_the_checkpoint():
    clipper = build({"type": "autoclip", "scope": "parameter"})
    norms = [1.0 + i for i in range(30_000)]
    clipper.state["parts"] = {f"p{i}": {"history": History(None, norms)} for i in range(10)}
    saved, resumed = Pipeline(clipper).state_dict(), Pipeline(clipper.to_config())
    tracemalloc.start()
    resumed.load_state_dict(saved)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * len(saved["clipper"]["rule"])
    assert resumed.clipper.state["parts"]["p9"]["history"].percentile(50) == 15_000.5
