"""Every adapter can see inside the model."""

import math

import pytest

from tests.conformance.adapters import every_adapter, needs
from tests.conformance.plan import Plan, assert_same
from tests.support import oracle
from tests.support.logs import steps


@needs("whole steps")
def bad_data_is_traced(adapter, folder):
    x, weight = oracle.rows()
    x[[1, 3], -1, 0] = math.nan
    adapter.train(Plan("monitor", (x, weight), folder))
    found = {each["step"]: each.get("nonfinite_cause") for each in steps(folder) if each["skipped"]}
    assert found == {2: None, 4: "input"}


@needs("whole steps")
def layers_are_recorded_and_nothing_changes(adapter, folder):
    block, data = {"type": "monitor", "log_activations_every": 3}, oracle.rows()
    watched = adapter.train(Plan(block, data, folder / "a"))
    assert_same(watched, adapter.train(Plan("monitor", data, folder / "b")))
    found = {each["step"]: each["layers"] for each in steps(folder / "a") if "layers" in each}
    weights, bias = oracle.initial_weights()[:2]
    sizes = [
        ((x @ weights.T + bias) ** 2).mean() ** 0.5 for x in data[0][0].numpy().reshape(2, 2, 3)
    ]
    assert list(found) == [1, 4]
    (first,) = (figures for name, figures in found[1].items() if name.endswith("first"))
    assert first["activation"] == pytest.approx(max(sizes), rel=0.01)


test_inside = every_adapter([bad_data_is_traced, layers_are_recorded_and_nothing_changes])
