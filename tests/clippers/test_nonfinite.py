import copy
import math

import pytest
import torch
from allennlp.common import Params
from allennlp.training.optimizers import Optimizer

from allennlp_clip import NonFiniteGradientError
from tests.support.tensors import NORM, build, feed, named, parameter


def test_the_error_policy_names_the_step_and_the_parameter():
    with pytest.raises(NonFiniteGradientError, match=r"Step 2.*p0\.weight.*on_nonfinite"):
        feed(build(NORM, on_nonfinite="error"), [1, math.nan])


def test_one_skip_more_than_the_limit_is_an_error_even_across_a_resume():
    first, second = build(NORM, max_consecutive_skips=2), build(NORM, max_consecutive_skips=2)
    feed(first, [math.nan, math.nan, 1, math.nan, math.nan])
    second.load_state_dict(first.state_dict())
    with pytest.raises(NonFiniteGradientError, match=r"Step 6.*max_consecutive_skips is 2"):
        feed(second, [math.inf])


def test_warnings_do_not_flood_the_log(caplog):
    feed(build(NORM), [math.nan, 1] * 500)
    assert [record.args[2] for record in caplog.records] == [1, 2, 3, 10, 100]


def flattened(state):
    if isinstance(state, dict):
        return {key: flattened(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, torch.Tensor) else state


@pytest.mark.parametrize("name", Optimizer.list_available())
def test_a_skip_leaves_weights_and_optimizer_state_untouched(name):
    settings = {"type": name, "lr": 0.1} if name == "sgd" else {"type": name}
    if name == "multi":
        settings = {
            "type": name,
            "optimizers": {"default": {"type": "adam"}, "other": {"type": "adamw"}},
            "parameter_groups": [[["p1"], {"optimizer_name": "other"}]],
        }
    pairs = named(parameter([1.0, 2]), parameter([3.0, 4]))
    optimizer = Optimizer.from_params(Params(settings), model_parameters=pairs)

    def step(value):
        for (_, p), gradient in zip(pairs, torch.tensor([[1.0, 2], [3, value]])):
            p.grad = gradient.to_sparse() if name == "sparse_adam" else gradient
        build(NORM)(pairs, optimizer=optimizer)
        optimizer.step()
        return copy.deepcopy(([p.tolist() for _, p in pairs], flattened(optimizer.state_dict())))

    before = step(4)
    assert step(math.nan) == before
    assert step(4)[0] != before[0]
