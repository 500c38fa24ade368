"""One training run, in a plain torch loop with `attach`."""

import logging
import math
import random
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator, List, Optional

import torch

import allennlp_clip
from study import fine_tunes, problems, recipe_problems, scripts
from study.plan import Block, Workload
from study.results import Ending

Watch = Callable[[problems.Problem, torch.nn.Module, int, float, float], None]
"""Is told of each step, its loss and its rate, while the model has its gradients."""

_WIDEST_MATRIX = 1600  # Muon's authors leave embeddings and output layers to AdamW.
_FROM_TORCH = {name.lower(): name for name in ("Adam", "AdamW", "Adagrad", "RMSprop")}


def problem_named(name: str) -> Any:
    return {**vars(scripts), **vars(fine_tunes), **vars(recipe_problems), **vars(problems)}[name]


def run(
    data: Path, workload: Workload, block: Block, seed: int, log_dir: Optional[Path] = None
) -> Ending:
    with collected_warnings() as warnings:
        return Ending.of(score(data, workload, block, seed, log_dir), warnings)


@contextmanager
def collected_warnings() -> Iterator[List[str]]:
    """Keeps our warnings off the console, and lists them."""
    messages: List[str] = []
    handler, logger = logging.Handler(logging.WARNING), logging.getLogger("allennlp_clip")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def score(
    data: Path,
    workload: Workload,
    block: Block,
    seed: int,
    log_dir: Optional[Path] = None,
    watch: Optional[Watch] = None,
) -> float:
    """The validation score after the last step. Higher is better."""
    torch.set_num_threads(1)
    problem = problems.load(problem_named(workload.problem), data)
    torch.manual_seed(seed)
    model = problem.model().train()
    optimizers = _optimizers(problem, workload, [p for p in model.parameters() if p.requires_grad])
    pipelines = [
        allennlp_clip.attach(block, model, optimizer, log_dir=log_dir)
        for optimizer in (optimizers if block else [])
    ]
    try:
        found = _train(problem, workload, model, optimizers, pipelines, seed, watch)
    except allennlp_clip.NonFiniteGradientError as error:
        for pipeline in pipelines:
            pipeline.close(error)
        return problem.worst_score()
    is_accuracy = problem.unit == "points"
    figure = {"metric": "accuracy", "score": found / 100} if is_accuracy else {"finished": True}
    for pipeline in pipelines:
        pipeline.close(summary=figure)
    return found


def _train(
    problem: problems.Problem,
    workload: Workload,
    model: torch.nn.Module,
    optimizers: List[Any],
    pipelines: List[allennlp_clip.Pipeline],
    seed: int,
    watch: Optional[Watch],
) -> float:
    batches = problem.batches(random.Random(seed))
    for step in range(1, problem.steps + 1):
        inputs, targets = next(batches)
        weight = 1
        if workload.corrupt_every and step % workload.corrupt_every == 0:
            targets, weight = problem.corrupted(targets), 100
        model.zero_grad()
        loss = weight * problem.loss(model(inputs), targets)
        loss.backward()
        rate = workload.lr * _schedule(workload, step / problem.steps)
        if watch is not None:
            watch(problem, model, step, loss.item(), rate)
        if not (pipelines or watch or loss.isfinite()):
            return problem.worst_score()
        for pipeline in pipelines:
            pipeline.observe(loss)
        if problem.max_norm and not pipelines:
            torch.nn.utils.clip_grad_norm_(model.parameters(), problem.max_norm)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
    with torch.no_grad():
        found = problem.score(model.eval())
    return max(found, problem.worst_score()) if math.isfinite(found) else problem.worst_score()


def _optimizers(problem: Any, workload: Workload, parameters: List[torch.Tensor]) -> List[Any]:
    name, rate = workload.optimizer, workload.lr
    if name == "own":
        return [problem.optimizer(parameters, rate)]
    if name == "muon":
        matrices = [p for p in parameters if p.dim() == 2 and max(p.shape) < _WIDEST_MATRIX]
        rest = [p for p in parameters if not any(p is each for each in matrices)]
        muon = torch.optim.Muon(matrices, rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
        return [muon, torch.optim.AdamW(rest, rate)]
    if name in ("stable_adamw", "lion"):
        from optimi import Lion, StableAdamW

        return [(Lion if name == "lion" else StableAdamW)(parameters, rate, triton=False)]
    if name in _FROM_TORCH:
        return [getattr(torch.optim, _FROM_TORCH[name])(parameters, rate)]
    return [torch.optim.SGD(parameters, rate, 0.9 if name == "momentum" else 0)]


def _schedule(workload: Workload, done: float) -> float:
    """A warm-up takes the first tenth, and a decay is linear to 0."""
    start = 0.1 if workload.warmup else 0.0
    decays = workload.warmup if workload.decay is None else workload.decay
    return min(done / start if start else 1.0, (1 - done) / (1 - start) if decays else 1.0)
