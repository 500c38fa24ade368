"""Faults are planted in known places, and the right one must be named."""

import copy
import gc
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks as global_hooks
from torch.utils.checkpoint import checkpoint

import allennlp_clip
from allennlp_clip.gradients.tensors.compat import TORCH
from tests.callbacks.models import batch, build, train
from tests.conformance.plan import our_warnings
from tests.support.logs import steps
from tests.support.processes import on_ranks
from tests.support.tensors import real_scaler

PLACES = {
    "torch": ["embedding", "encoder.layers.0.linear1", "encoder.layers.1.self_attn", "head"],
    "llama": [f"lm.model.layers.{n}" for n in ("0.self_attn.o_proj", "0.mlp", "1.input_layernorm")],
    "cnn": ["0", "1", "3"],
}


def origin(folder):
    keys = "nonfinite_module", "nonfinite_pass", "nonfinite_cause"
    return next((tuple(map(each.get, keys)) for each in steps(folder) if keys[0] in each), None)


class Cnn(nn.Sequential):
    def __init__(self):
        parts = nn.Conv1d(1, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Conv1d(4, 2, 3)
        super().__init__(*parts, nn.Dropout(0.2))

    def forward(self, ids, mask):
        return super().forward(ids[:, None] / mask[:, :1, None]).square().mean()


def plant(module, spoil):
    forward = module.forward

    def spoilt(*args, **kwargs):
        output = forward(*args, **kwargs)
        return (spoil(output[0]), *output[1:]) if isinstance(output, tuple) else spoil(output)

    module.forward = spoilt


def nan_forward(values):
    return values + (values * 0).log() * 0


def nan_backward(values):
    return values + (values * 0).sqrt()


@pytest.mark.parametrize("way", ["forward", "backward"])
@pytest.mark.parametrize("kind, place", [(k, p) for k, places in PLACES.items() for p in places])
def test_a_planted_fault(tmp_path, kind, place, way):
    model = Cnn() if kind == "cnn" else build(kind)
    plant(model.get_submodule(place), nan_forward if way == "forward" else nan_backward)
    with our_warnings() as warnings:
        train(model, "auto", tmp_path)
    assert origin(tmp_path)[:2] == (place, way) and f"'{place}'" in " ".join(warnings)
    found = {each["code"]: each["text"] for each in allennlp_clip.report(tmp_path).findings}
    assert f"'{place}'" in found["nonfinite_module"]


def test_bad_data_a_bad_weight_and_a_bad_loss_are_told_apart(tmp_path):
    def with_nan(step):
        ids, mask = batch(step)
        return ids * (math.nan if step in (2, 6) else 1.0), mask

    train(Cnn(), "auto", tmp_path / "data", 7, batches=with_nan)
    assert origin(tmp_path / "data")[1:] == ("forward", "input")
    assert [each["step"] for each in steps(tmp_path / "data") if "nonfinite_module" in each] == [6]

    model = Cnn()
    model[3].weight.data[0, 0, 0] = math.inf
    assert train(model, "auto", tmp_path / "weight")
    assert origin(tmp_path / "weight") == ("3", "forward", "weight")

    plant(model := Cnn(), nan_forward)
    train(model, "auto", tmp_path / "loss")
    assert origin(tmp_path / "loss") == ("", "forward", "loss")


def test_an_overflow_of_float16(tmp_path):
    plant((model := Cnn())[4], lambda values: (values * 1e9).half())
    plant(model, lambda loss: loss.float())
    with mock.patch.object(torch.Tensor, "square", lambda self: self.float() ** 2):
        train(model, "auto", tmp_path)
    assert origin(tmp_path) == ("4", "forward", "overflow")


def test_a_mask_of_minus_infinity_is_no_fault(tmp_path):
    model = build("torch")
    plant(model.head, nan_forward)
    mask = torch.full((12, 12), -math.inf).triu(1)
    encode = model.encoder.forward
    model.encoder.forward = lambda states, **_: encode(states, mask)
    train(model, "auto", tmp_path)
    assert origin(tmp_path) == ("head", "forward", "code")


def test_looking_changes_nothing_and_leaves_nothing(tmp_path):
    def run():
        torch.manual_seed(0)
        model = Cnn()

        def batches(step):
            hooks.append(len(global_hooks) - others)
            ids, mask = batch(step)
            return ids, mask * (step not in (2, 5))

        return train(model, "auto", steps=7, batches=batches).state_dict(), torch.get_rng_state()

    gc.collect()
    hooks, others = [], len(global_hooks)
    state, chance = run()
    assert hooks == [0, 0, 1, 1, 1, 0, 0]
    with mock.patch("allennlp_clip.callbacks.inside.nonfinite.NanTracer.before_optimizer_step"):
        expected, expected_chance = run()
    assert all(torch.equal(state[key], expected[key]) for key in state)
    assert torch.equal(chance, expected_chance)


def test_one_nan_is_watched_for_briefly_and_one_that_comes_again_is_found(tmp_path):
    def batches(step):
        watched.append(len(global_hooks) > others)
        ids, mask = batch(step)
        return ids * (math.nan if step % 100 == 1 else 1.0), mask

    gc.collect()
    watched, others = [], len(global_hooks)
    train(Cnn(), "auto", tmp_path, 201, batches=batches)
    assert sum(watched[:100]) == 20 and steps(tmp_path)[200]["nonfinite_cause"] == "input"


def test_a_scaler_that_looks_for_its_scale_arms_nothing():
    model, scaler = Cnn(), real_scaler(init_scale=2.0**127)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    pipeline, others = allennlp_clip.attach("auto", model, optimizer, scaler), len(global_hooks)
    for step in range(3):
        loss = model(*batch(step)) * 1e4
        pipeline.observe(loss)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert pipeline.last_result.skipped and len(global_hooks) <= others


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("spoil, way", [(nan_forward, "forward"), (nan_backward, "backward")])
def test_under_activation_checkpointing(tmp_path, is_reentrant, spoil, way):
    model = build("torch")
    for layer in model.encoder.layers:
        layer.forward = lambda states, own=layer.forward, **_: checkpoint(
            own, states, use_reentrant=is_reentrant
        )
    plant(model.encoder.layers[0].linear2, spoil)
    train(model, "auto", tmp_path)
    assert origin(tmp_path)[:2] == ("encoder.layers.0.linear2", way)


@pytest.mark.slow
@pytest.mark.skipif(TORCH < (2, 3), reason="needs torch.compile")
def test_a_compiled_model_is_not_compiled_again(tmp_path):
    gc.collect()  # Another test's hooks must not come off in the middle of this one.
    graphs = []
    model = torch.compile(Cnn(), backend=lambda graph, _: graphs.append(graph) or graph)
    train(model, "auto", tmp_path, 12, batches=lambda i: (batch(i)[0], batch(i)[1] * (i % 2)))
    assert sum(each["skipped"] for each in steps(tmp_path)) == 6 and len(graphs) == 1


def test_a_copy_of_the_model_is_not_watched(tmp_path):
    def batches(step):
        plant((twin := copy.deepcopy(model))[0], nan_forward)
        twin(*batch(step))
        return batch(step)

    model = Cnn()
    model[3].bias.data[0] = math.nan
    train(model, "auto", tmp_path, batches=batches)
    assert origin(tmp_path)[0] == "3"


def on_one_rank(rank, folder):
    model = build("torch")
    plant(model.encoder.layers[1].linear1, nan_forward if rank else lambda values: values)
    train(nn.parallel.DistributedDataParallel(model), "auto", folder)


@pytest.mark.slow
def test_a_fault_that_only_the_second_rank_sees(tmp_path):
    on_ranks(on_one_rank, tmp_path, 2, tmp_path)
    assert origin(tmp_path) == ("encoder.layers.1.linear1", "forward", "code")
