"""A copy of a watched model holds nothing of ours, and `DataParallel`'s replicas are watched."""

import copy
import gc
import math
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks as global_hooks

from allennlp_clip import attach
from allennlp_clip.gradients.tensors.compat import TORCH
from tests.callbacks.models import build, train
from tests.support.logs import column, steps

EVERY_KEY = {"type": "auto", "log_activations_every": 1, "max_attention_logit": 1.0}


def new_layer():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)


def take_step(optimizer, forward, value=1.0):
    optimizer.zero_grad()
    forward(torch.randn(5, 4, 8) * value).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("block", ["auto", EVERY_KEY])
def test_after_a_nan_the_model_can_be_pickled_copied_and_scripted(block):
    model = new_layer()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    pipeline = attach(block, model, optimizer)
    take_step(optimizer, model, math.nan)
    assert b"allennlp_clip" not in pickle.dumps(model) + pickle.dumps(copy.deepcopy(model))
    inputs = torch.randn(5, 4, 8)
    assert torch.allclose(torch.jit.script(model)(inputs), model(inputs), atol=1e-5)
    pipeline.close()


def replica_of(module):
    """As `torch.nn.parallel.replicate` makes one, which needs several GPUs."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        replica._modules[name] = replica_of(child)
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter + 0)
    return replica


def test_replicas_on_threads_are_watched(tmp_path, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)  # So that the threads do interleave.

    def on_a_thread(inputs):
        replica = replica_of(model)
        together.wait()
        return torch.stack([replica(inputs) for _ in range(10)]).mean(0)

    def in_parallel(inputs):
        with ThreadPoolExecutor(4) as threads:
            return torch.cat(list(threads.map(on_a_thread, inputs.chunk(4, 1))))

    model, together = new_layer(), threading.Barrier(4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    pipeline = attach(EVERY_KEY, model, optimizer, log_dir=tmp_path)
    for value in [10, math.nan, *[10] * 15, math.nan]:
        take_step(optimizer, in_parallel, value)
    pipeline.close()
    logits = column(tmp_path, "max_attention_logit")
    assert logits[0] > 20 and logits[-2] < 3 and steps(tmp_path)[-1]["nonfinite_cause"] == "input"


def test_a_run_that_is_never_closed_leaves_no_hook_behind():
    gc.collect()
    others, model = len(global_hooks), new_layer()
    attach(EVERY_KEY, model, optimizer := torch.optim.SGD(model.parameters(), 0.01))
    assert len(global_hooks) > others
    del model, optimizer
    gc.collect()
    assert len(global_hooks) == others


@pytest.mark.slow
@pytest.mark.skipif(TORCH < (2, 3), reason="needs torch.compile")
@pytest.mark.parametrize("kind", ["torch", "llama"])
def test_a_compiled_model_is_watched_too(tmp_path, kind):
    torch._dynamo.reset()
    block = {**EVERY_KEY, "max_attention_logit": 1e-3}
    train(build(kind).eval(), block, tmp_path / "eager")
    train(torch.compile(build(kind).eval(), backend="eager"), block, tmp_path / "compiled")
    eager, compiled = (column(tmp_path / n, "max_attention_logit") for n in ("eager", "compiled"))
    assert compiled == pytest.approx(eager, rel=1e-3)
