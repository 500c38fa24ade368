"""One training run, in a plain torch loop."""

import math
import random
from pathlib import Path
from typing import Any, Callable, Optional

import torch

from allennlp_clip import GradientClipper, NonFiniteGradientError
from study import problems
from study.plan import Block, Workload


def score(data: Path, workload: Workload, block: Block, seed: int) -> float:
    torch.set_num_threads(1)
    try:
        return train(data, workload, block and GradientClipper.from_config(block), seed)
    except NonFiniteGradientError:
        return problems.load(workload.problem, data).worst_score()


def train(folder: Path, workload: Workload, clipper: Optional[Callable], seed: int) -> float:
    """The validation score after the last step. Higher is better."""
    problem = problems.load(workload.problem, folder)
    torch.manual_seed(seed)
    model = problem.model().train()
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    optimizer = _optimizer(workload, [p for _, p in named])
    batches = problem.batches(random.Random(seed))
    for step in range(1, problem.steps + 1):
        optimizer.param_groups[0]["lr"] = workload.lr * _schedule(workload, step / problem.steps)
        inputs, targets = next(batches)
        weight = 1
        if workload.corrupt_every and step % workload.corrupt_every == 0:
            targets, weight = problem.corrupted(targets), 100
        optimizer.zero_grad()
        loss = weight * problem.loss(model(inputs), targets)
        if not loss.isfinite():
            return problem.worst_score()
        loss.backward()
        if clipper is not None:
            clipper(named, optimizer=optimizer, loss=loss)
        optimizer.step()
    with torch.no_grad():
        score = problem.score(model.eval())
    return max(score, problem.worst_score()) if math.isfinite(score) else problem.worst_score()


def _optimizer(workload: Workload, parameters: Any) -> torch.optim.Optimizer:
    if workload.optimizer == "adamw":
        return torch.optim.AdamW(parameters, workload.lr)
    momentum = 0.9 if workload.optimizer == "momentum" else 0
    return torch.optim.SGD(parameters, workload.lr, momentum)


def _schedule(workload: Workload, done: float) -> float:
    """Constant, or a warm-up over the first tenth and then a linear decay."""
    return min(done / 0.1, (1 - done) / 0.9) if workload.warmup else 1.0
