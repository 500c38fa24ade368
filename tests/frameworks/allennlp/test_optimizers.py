import copy
import math

import pytest
import torch
from allennlp.common import Params
from allennlp.training.optimizers import Optimizer

from tests.support.tensors import NORM, build, named, parameter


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
