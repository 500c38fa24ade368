"""One small model, and what to do with it, for any adapter to carry out."""

import logging
import os
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple, Optional

import torch

from tests.support.oracle import LR, Net

DEVICE = os.environ.get("CONFORMANCE_DEVICE", "cpu")
"""`make gpu-check` sets it to "cuda". The oracles stay on the CPU."""


class Model(Net):
    """The oracle's network, with batch-norm statistics on the side."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(3, momentum=0.01, affine=False)

    def forward(self, x, weight, labels=None):
        with torch.autocast(DEVICE, enabled=False):
            self.norm(x + 0 * weight[:, None])
            loss = super().forward(x, weight)
        return loss if weight.any() else loss + float("nan")  # As with no labels: 0 / 0.


def sgd(parameters):
    return torch.optim.SGD(parameters, LR)


@dataclass
class Plan:
    """Each step is four rows of `data`, in two accumulated batches where the adapter can."""

    block: Any
    """`None` trains without us."""
    data: Any
    folder: Path
    scaled: bool = False
    new_model: Callable = Model
    new_optimizer: Callable = sgd
    gamma: float = 1.0
    """Of a scheduler that multiplies whatever rate it finds, after each step."""
    own_limit: bool = True
    """Whether Hugging Face and DeepSpeed have their default limit on the norm."""
    two_optimizers: bool = False
    save_at: Optional[int] = None
    resume: bool = False
    """From the checkpoint of step `save_at`."""

    @property
    def batches(self):
        x, weight = (each.to(DEVICE) for each in self.data)
        return list(zip(x.reshape(-1, 2, 3), weight.reshape(-1, 2)))

    def build(self):
        return self.with_optimizers(self.new_model().to(DEVICE))

    def with_optimizers(self, model):
        parts = (model.first, model.second) if self.two_optimizers else (model,)
        return model, [self.new_optimizer(list(part.parameters())) for part in parts]

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, self.gamma)


@dataclass
class SplitPlan(Plan):
    """The data and the model are on the first GPU, except for the last layer with weights."""

    elsewhere: str = "cuda:0"

    @property
    def batches(self):
        return [(x.cuda(), weight.cuda()) for x, weight in super().batches]

    def build(self):
        model = self.new_model().cuda()
        if self.elsewhere != "cuda:0":
            *_, last = (each for each in model.modules() if list(each.parameters(False)))
            last.to(self.elsewhere).forward = partial(_forward_on, self.elsewhere, last)
        return self.with_optimizers(model)


@dataclass
class PinnedPlan(Plan):
    """The model stays on the first GPU, under a framework that sees none and would move it back."""

    def build(self):
        model = self.new_model().cuda()
        model._apply, model.forward = partial(_stay, model), partial(_forward_on, "cuda:0", model)
        return self.with_optimizers(model)


def _stay(model, *_, **__):
    return model


def _forward_on(device, layer, *inputs):
    return type(layer).forward(layer, *(each.to(device) for each in inputs)).cuda()


class Trained(NamedTuple):
    model: Any
    optimizer: Any
    pipeline: Any

    @property
    def weights(self):
        return [p.detach().to("cpu", copy=True) for p in self.model.parameters()]


@contextmanager
def our_warnings():
    """As `caplog`, which another process lacks."""
    found, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    handler.addFilter(lambda record: "is at its default of 1.0" not in record.getMessage())
    logging.getLogger("allennlp_clip").addHandler(handler)
    try:
        yield found
    finally:
        logging.getLogger("allennlp_clip").removeHandler(handler)


def assert_same(first, second):
    assert all(torch.equal(a, b) for a, b in zip(first.weights, second.weights))
