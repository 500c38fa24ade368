"""Runs that fail unless something is done."""

import math
from typing import Any, Callable

import torch

from study import problems, recipe_problems
from study.trial import Trial


def _plain(
    trial: Trial, kind: type, optimizer: str, rate: Callable, steps: int, **more: Any
) -> None:
    problem, model, turns = trial.supervised(kind, optimizer, rate, steps, **more)
    for _, x, y, step in turns:
        step(problem.loss(model(x), y))


def pretrained_collapse(trial: Trial) -> None:
    _plain(trial, problems.FineTune, "AdamW", lambda _: 6e-3, 100)


def pretrained_collapse_in_warm_up(trial: Trial) -> None:
    _plain(trial, recipe_problems.AllWeights, "AdamW", lambda i: 2e-2 * min(1, i / 60), 160)


def adapters_collapse(trial: Trial) -> None:
    _plain(trial, recipe_problems.Adapters, "AdamW", lambda _: 0.1, 120)


def exploding_rnn(trial: Trial) -> None:
    _plain(trial, problems.Tagger, "SGD", lambda _: 4, 300)


def dead_units(trial: Trial) -> None:
    _plain(trial, problems.Digits, "SGD", lambda _: 0.5, 300, momentum=0.9)


def saturated_units(trial: Trial) -> None:
    _plain(trial, recipe_problems.Denoiser, "RMSprop", lambda _: 0.05, 300)


def rate_leaps(trial: Trial) -> None:
    _plain(trial, recipe_problems.Perceptron, "Adam", lambda i: 3e-3 if i < 200 else 1, 400)


def rate_leaps_in_a_gru(trial: Trial) -> None:
    _plain(trial, recipe_problems.WordGru, "RMSprop", lambda i: 5e-3 if i < 120 else 2, 260)


def rate_keeps_rising(trial: Trial) -> None:
    _plain(trial, problems.Digits, "AdamW", lambda i: 2e-3 * 1.018**i, 450)


def warm_up_goes_too_far(trial: Trial) -> None:
    _plain(trial, problems.Transformer, "AdamW", lambda i: 3 * min(1, i / 200) ** 3, 300)


def sgd_passes_its_limit(trial: Trial) -> None:
    _plain(trial, recipe_problems.ZeroBranches, "SGD", lambda i: i / 1500, 400, momentum=0.9)


def adam_far_too_high(trial: Trial) -> None:
    _plain(trial, recipe_problems.Convolutions, "Adam", lambda _: 3, 300)


def _with_fault(trial: Trial, kind: type, harm: Callable[[torch.Tensor], Any]) -> None:
    problem, model, turns = trial.supervised(kind, "Adam", lambda _: 3e-3, 400)
    for i, x, y, step in turns:
        if i == 250:
            harm(next(model.parameters()).data)
        step(problem.loss(model(x), y))


def a_weight_turns_nan(trial: Trial) -> None:
    _with_fault(trial, recipe_problems.Perceptron, lambda w: w.view(-1)[9].fill_(math.nan))


def weights_are_corrupted(trial: Trial) -> None:
    _with_fault(trial, recipe_problems.Perceptron, lambda w: w.normal_(0, 30))


def labels_turn_random(trial: Trial) -> None:
    problem, model, turns = trial.supervised(problems.Digits, "Adam", lambda _: 3e-3, 400)
    for i, x, y, step in turns:
        step(problem.loss(model(x), problem.corrupted(y) if i >= 200 else y))


def inputs_turn_blank(trial: Trial) -> None:
    problem, model, turns = trial.supervised(recipe_problems.Field, "Adam", lambda _: 0.02, 600)
    for i, x, y, step in turns:
        step(problem.loss(model(x * (i < 400)), y))


CHOOSING = [
    *(pretrained_collapse, adapters_collapse, exploding_rnn, saturated_units),
    *(rate_leaps, rate_keeps_rising, a_weight_turns_nan, labels_turn_random),
]
HELD_OUT = [
    *(pretrained_collapse_in_warm_up, dead_units, rate_leaps_in_a_gru, warm_up_goes_too_far),
    *(sgd_passes_its_limit, adam_far_too_high, weights_are_corrupted, inputs_turn_blank),
]
