"""Every adapter can see inside the model."""

import copy
import math
import pickle

import pytest

from tests.conformance.adapters import every_adapter, needs
from tests.conformance.plan import Model, Plan, assert_same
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


@needs("whole steps", "parameters that can be copied")
def a_copy_in_mid_run_holds_nothing_of_ours(adapter, folder):
    class Copying(Model):
        def forward(self, x, weight, labels=None):
            for layer in (self.first, self.second, self.norm):
                copies.append(pickle.dumps(copy.deepcopy(layer)))
            return super().forward(x, weight)

    copies, block = [], {"type": "monitor", "log_activations_every": 1}
    adapter.train(Plan(block, oracle.rows(nan=2), folder, new_model=Copying))
    assert len(copies) == 36 and not any(b"allennlp_clip" in pickled for pickled in copies)


test_inside = every_adapter(
    [
        bad_data_is_traced,
        layers_are_recorded_and_nothing_changes,
        a_copy_in_mid_run_holds_nothing_of_ours,
    ]
)
