"""A saved key cannot change without a new format, and so without a migration."""

import json

import pytest

from allennlp_clip import ConfigurationError, Pipeline
from tests.support.loops import train

KEYS = {
    6: {
        "log": ["backlog", "folder", "marks", "overspent", "place", "recent"],
        "checks": ["highest_rate"],
        "place": ["batches", "epoch"],
        "rate": ["asked_rate", "direction", "highest_rate", "peak_rate", "update"],
        "guard": [
            *("ceiling", "checkpoints", "has_had_a_value", "metrics"),
            *("probation", "recovery", "watch"),
        ],
        "ceiling": ["adjustment", "healthy_rate", "is_for_long_steps", "last_asked", "rate"],
        "probation": ["first_step", "highest_loss", "losses", "peak_rate", "suspicion", "until"],
        "checkpoints": ["good", "latest"],
        "watch": ["curve", "healthy_step", "is_calm"],
        "curve": [
            *("counts_steps", "first_points", "has_moved", "idle", "is_positive", "metric"),
            *("nonfinite", "open_points", "points", "window_size", "windows"),
        ],
        "recovery": [
            *("attempts", "highest_normal", "phase"),
            *("trial", "undone_at", "until", "was_the_data"),
        ],
    }
}


def test_the_keys_are_those_of_their_format(tmp_path):
    saved = train([[3, 4]] * 3, "auto", tmp_path).state_dict()
    assert saved.keys() == Pipeline("auto").state_dict().keys()
    run = json.loads(saved["recorder"])
    assert sorted(run) == ["block", "callbacks"]
    parts = {name: state for name, state in run["callbacks"].items() if state}
    parts["place"] = parts["log"]["place"]
    parts.update({name: part for name, part in parts["guard"].items() if isinstance(part, dict)})
    parts["curve"] = parts["watch"]["curve"]
    found = {name: sorted(part) for name, part in parts.items()}
    assert found == KEYS[saved["format_version"]]


@pytest.mark.parametrize(
    "change, message",
    [({"format_version": 7}, "newer.*Upgrade"), ({"recorder": '{"log": 1}'}, "damaged")],
)
def test_a_state_that_cannot_be_read_is_named(change, message):
    with pytest.raises(ConfigurationError, match=message):
        Pipeline("auto").resume({**Pipeline("auto").state_dict(), **change})
