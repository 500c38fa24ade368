"""One run of the guard's study. A scenario is a function that trains in a `Trial`."""

import math
import random
from pathlib import Path
from typing import Any, Callable, Iterable, NamedTuple, Optional, Tuple

import torch
from torch import Tensor, nn

import allennlp_clip
from study import problems, training


class Ending(NamedTuple):
    untrained: float
    score: float
    """Higher is better."""
    was_warned: bool
    was_stopped: bool
    rollbacks: int


class Trial:
    def __init__(self, data: Path, action: str, seed: int, log_dir: Optional[Path]) -> None:
        self.data, self.seed = data, seed
        self._block = {"type": "monitor", "on_divergence": action}
        self._log_dir, self.pipelines = log_dir, []
        self.rollbacks, self.untrained = 0, -math.inf
        self.score: Callable[[], float] = lambda: -math.inf

    def scored_by(self, score: Callable[[], Any]) -> None:
        """Each scoring draws the same random numbers, and leaves the run's own alone."""

        def seeded() -> float:
            with torch.no_grad(), torch.random.fork_rng([]):
                torch.manual_seed(0)
                return float(score())

        self.score, self.untrained = seeded, seeded()

    def stepper(self, model: nn.Module, optimizer: Any) -> Callable[[Tensor], None]:
        """Attaches the block. Returns a function that takes one step on a loss."""
        pipeline = allennlp_clip.attach(self._block, model, optimizer, log_dir=self._log_dir)
        self.pipelines.append(pipeline)

        def step(loss: Tensor) -> None:
            optimizer.zero_grad()
            loss.backward()
            pipeline.observe(loss)
            optimizer.step()
            rollback = pipeline.last_result.rollback
            if rollback is not None:
                self.rollbacks += 1 if rollback.steps_lost >= 0 else -1  # Or it was undone.

        return step

    def supervised(
        self, kind: type, optimizer: str, rate: Callable[[int], float], steps: int, **settings: Any
    ) -> Tuple[Any, nn.Module, Iterable[Tuple[int, Any, Tensor, Callable]]]:
        """A problem, its model, and for each step its number, its batch and the `stepper`."""
        problem = problems.load(kind, self.data)
        torch.manual_seed(self.seed)
        model = problem.model()
        trained = [p for p in model.parameters() if p.requires_grad]
        made = getattr(torch.optim, optimizer)(trained, rate(1), **settings)
        step = self.stepper(model, made)
        self.scored_by(lambda: problem.score(model.eval()))

        def turns() -> Iterable[Tuple[int, Any, Tensor, Callable]]:
            model.train()
            for i, batch in zip(range(1, steps + 1), problem.batches(random.Random(self.seed))):
                made.param_groups[0]["lr"] = rate(i)
                yield (i, *batch, step)

        return problem, model, turns()


def run(
    scenario: Callable[[Trial], None], data: Path, action: str, seed: int, log_dir: Optional[Path]
) -> Ending:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Vanishing gradients are otherwise very slow.
    torch.manual_seed(seed)
    trial, error = Trial(data, action, seed, log_dir), None
    with training.collected_warnings() as messages:
        try:
            scenario(trial)
        except (allennlp_clip.DivergenceError, allennlp_clip.NonFiniteGradientError) as raised:
            error = raised
        for pipeline in trial.pipelines:
            pipeline.close(error)
    score = trial.score()
    score = max(score, trial.untrained) if math.isfinite(score) else trial.untrained
    was_warned = any("The run " in each for each in messages)
    return Ending(trial.untrained, score, was_warned, error is not None, trial.rollbacks)
