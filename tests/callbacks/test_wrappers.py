"""Optimizers, scalers and checkpoints that could let a step past, or be harmed by us."""

import copy
import gc
import io
import json
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from pytest import approx

from allennlp_clip import ConfigurationError, Pipeline, attach
from tests.support.cuda import gpus
from tests.support.logs import column, steps
from tests.support.tensors import NORM, needs_torch_2, real_scaler

CLIPPED = [-0.6, -0.8]


class Line(torch.nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def forward(self, gradient=(3.0, 4.0)):
        return (self.weight * torch.tensor(gradient)).sum()


def start(optimizer_class=torch.optim.SGD):
    model = Line()
    return model, optimizer_class(model.parameters(), 1)


def train(model, optimizer, count=1, scaler=None, gradient=(3.0, 4.0)):
    for _ in range(count):
        optimizer.zero_grad()
        (scaler.scale(model(gradient)) if scaler else model(gradient)).backward()
        (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()


class Noam:
    """It sets the rate itself, and nests the state of what it wraps."""

    def __init__(self, parameters, lr):
        self.optimizer, self.count, self.peak = torch.optim.SGD(parameters, 0), 0, lr
        self.zero_grad = self.optimizer.zero_grad

    param_groups = property(lambda self: self.optimizer.param_groups)

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = self.peak / self.count
        self.optimizer.step()

    def state_dict(self):
        return {"count": self.count, "inner": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.count = state["count"]
        self.optimizer.load_state_dict(state["inner"])


def test_a_wrapper_that_steps_only_what_it_wraps_is_noticed(caplog):
    model, sam = start(Noam)
    attach(NORM, model, sam)
    sam.param_groups[0]["lr"] = 1
    train(model, sam.optimizer, 20)
    (message,) = caplog.messages
    assert "nothing is being clipped" in message and "inside a wrapper" in message


def test_long_accumulation_and_optimizers_that_take_turns_are_no_cause_for_alarm(caplog):
    model, first = start()
    second = torch.optim.Adam(model.parameters())
    attach(NORM, model, first), attach(NORM, model, second)
    for _ in range(200):
        model().backward()
    first.step()
    train(model, second, 300)
    assert not caplog.messages


def test_backward_passes_that_pile_up_are_noticed(caplog):
    model, optimizer = start()
    attach(NORM, model, optimizer)
    for _ in range(1100):
        model().backward()
    (message,) = caplog.messages
    assert "1025 backward passes" in message


@needs_torch_2
def test_clipping_that_comes_before_ours_is_noticed(caplog):
    model, optimizer = start()
    attach({**NORM, "max_norm": 10}, model, optimizer)
    train(model, optimizer, 5)
    assert not caplog.messages
    for size in range(1, 20):
        optimizer.zero_grad()
        (size * model()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    (message,) = caplog.messages
    assert "to a norm of 1 on" in message and "max_grad_norm" in message


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_says_that_it_is_unclipped_and_can_be_attached_anew(caplog, clone):
    (model, optimizer), scaler = start(), real_scaler()
    first = attach(NORM, model, optimizer, scaler)
    twin, twin_optimizer, twin_scaler = clone((model, optimizer, scaler))
    assert "the copy will not be clipped" in caplog.text
    attach(NORM, twin, twin_optimizer, twin_scaler)
    train(twin, twin_optimizer, 1, twin_scaler)
    assert twin.weight.tolist() == approx(CLIPPED)
    assert model.weight.tolist() == [0, 0] and first.clipper.completed_steps == 0


def test_a_copy_of_a_pipeline_has_a_log_of_its_own(tmp_path):
    (model, optimizer), (twin, twin_optimizer) = start(), start()
    first = attach(NORM, model, optimizer, log_dir=tmp_path)
    train(model, optimizer, 2)
    twin().backward()
    copy.deepcopy(first).clip(twin, twin_optimizer)
    train(model, optimizer, 2)
    assert column(tmp_path, "step") == [1, 2, 3, 4]
    assert column(tmp_path / "optimizer_1", "step") == [1, 2, 3]


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("unclipped_steps", [0, 20])
def test_state_that_is_older_than_the_optimizers_is_named(caplog, optimizer_class, unclipped_steps):
    model, optimizer = start(optimizer_class)
    attach("autoclip", model, optimizer)
    train(model, optimizer, 5)
    for count in (unclipped_steps, 0):
        saved, optimizer = optimizer.state_dict(), optimizer_class(model.parameters(), 1)
        optimizer.load_state_dict(saved)
        train(model, optimizer, count)
    attach("autoclip", model, optimizer)
    train(model, optimizer)
    assert ("from step 5, and older" in caplog.text) == bool(unclipped_steps)


def test_a_loss_tensor_that_is_refilled():
    model, optimizer = start()
    clipping, loss = attach(NORM, model, optimizer), torch.zeros(())
    clipping.observe(loss.fill_(1))
    clipping.observe(loss.fill_(5))
    train(model, optimizer)
    assert clipping.last_result.loss == 6


def test_closed_trials_that_share_a_scaler_are_freed():
    scaler, weights = real_scaler(), []
    for _ in range(10):
        model, optimizer = start()
        clipping = attach(NORM, model, optimizer, scaler)
        train(model, optimizer, 2, scaler)
        clipping.close()
        weights.append(weakref.ref(model.weight))
    del model, optimizer, clipping
    gc.collect()
    assert not any(each() is not None for each in weights) and "step" not in vars(scaler)


def test_after_close_the_history_is_still_saved_and_a_new_attach_starts_afresh(caplog):
    model, optimizer = start()
    clipping = attach("autoclip", model, optimizer)
    train(model, optimizer, 3)
    clipping.close()
    resumed = torch.optim.SGD(model.parameters(), 1)
    resumed.load_state_dict(optimizer.state_dict())
    assert attach("autoclip", model, resumed).clipper.completed_steps == 3
    train(model, optimizer, 2)
    assert caplog.text.count("close() was called") == hasattr(optimizer, "register_step_pre_hook")
    assert attach("autoclip", model, optimizer).clipper.completed_steps == 0


@pytest.mark.parametrize("whole_model", [False, True])
def test_heads_with_an_optimizer_each_outlast_a_nan(whole_model):
    heads = torch.nn.ModuleList(Line() for _ in range(3))
    optimizers = [torch.optim.SGD(head.parameters(), 1) for head in heads]
    for head, optimizer in zip(heads, optimizers):
        attach(NORM, heads if whole_model else head, optimizer)
    for step in range(9):
        heads.zero_grad(set_to_none=True)
        heads[step % 3]((math.nan if step == 3 else 3.0, 4.0)).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert [head.weight[0].item() for head in heads] == approx([-1.2, -1.8, -1.8])


def test_a_wrapper_that_nests_its_state_saves_and_resumes():
    model, optimizer = start(Noam)
    attach("autoclip", model, optimizer)
    train(model, optimizer, 3)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed, stock = Noam(model.parameters(), 1), Noam(model.parameters(), 1)
    clipping = attach("autoclip", model, resumed)
    for each in (resumed, stock):
        each.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert clipping.clipper.completed_steps == resumed.count == stock.count == 3


@needs_torch_2
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("before, after", [(False, True), (True, True), (True, False)])
def test_distributed_checkpoints_load_with_or_without_us(tmp_path, caplog, flatten, before, after):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    options = {"options": states.StateDictOptions(flatten_optimizer_state_dict=flatten)}
    model, optimizer = start(torch.optim.Adam)
    before and attach("autoclip", model, optimizer)
    train(model, optimizer, 3)
    dcp.save(states.get_optimizer_state_dict(model, optimizer, **options), checkpoint_id=tmp_path)

    model, optimizer = start(torch.optim.Adam)
    clipping = after and attach("autoclip", model, optimizer)
    state = states.get_optimizer_state_dict(model, optimizer, **options)
    dcp.load(state, checkpoint_id=tmp_path)
    states.set_optimizer_state_dict(model, optimizer, state, **options)
    assert optimizer.state[model.weight]["step"] == 3
    assert not after or clipping.clipper.completed_steps == 3 * before
    assert caplog.text.count("history starts empty") == (not before)


def test_a_backward_pass_after_unscaling_is_an_error():
    (model, optimizer), scaler = start(), real_scaler()
    attach(NORM, model, optimizer, scaler)
    scaler.scale(model()).backward()
    scaler.unscale_(optimizer)
    scaler.scale(model()).backward()
    with pytest.raises(RuntimeError, match="unscale_"):
        scaler.step(optimizer)


def test_no_value_for_the_log_stops_training(tmp_path):
    (model, optimizer), cycle = start(), []
    cycle.append(cycle)
    odd = {"nan": math.nan, "epoch": np.int64(3), "t": torch.ones(2), "cycle": cycle, (1,): object}
    model().backward()
    Pipeline(NORM, tmp_path).clip(model, optimizer, log=odd)
    (line,) = steps(tmp_path)
    assert (line["nan"], line["epoch"], line["t"]) == (None, 3, [1, 1])


@needs_torch_2
@pytest.mark.parametrize("dtype", ["uint8", "float8_e4m3fn"])
@gpus()
def test_a_frozen_quantised_weight_on_a_device(dtype):
    model = Line()
    model.frozen = torch.nn.Parameter(torch.ones(4).to(getattr(torch, dtype)), requires_grad=False)
    optimizer = torch.optim.SGD(model.cuda().parameters(), 1)
    attach("auto", model, optimizer)
    model.weight.grad = torch.tensor([3.0, 4.0], device="cuda")
    optimizer.step()
    assert model.weight.tolist() == approx([-0.42, -0.56])


def test_the_log_has_the_rate_that_an_optimizer_has_found(tmp_path):
    model, optimizer = start()
    optimizer.param_groups[0].update(d=1e-3, k=0)  # As in Prodigy and D-Adaptation.
    attach(NORM, model, optimizer, log_dir=tmp_path)
    train(model, optimizer)
    assert json.loads((tmp_path / "gradient_clipping.jsonl").read_text())["learning_rate"] == 1e-3


def test_a_step_under_graph_capture_is_refused(monkeypatch):
    model, optimizer = start()
    attach(NORM, model, optimizer)
    model().backward()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ConfigurationError, match="CUDA graph capture"):
        optimizer.step()
