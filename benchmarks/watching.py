"""What measuring the update, the guard and the checks add to a whole training step."""

import time
from functools import partial, partialmethod
from typing import Any, Callable, Dict, Tuple

import torch
from torch import nn

from allennlp_clip import Pipeline
from allennlp_clip.callbacks import backward_hooks
from allennlp_clip.callbacks.checks.passes import GradientHistory
from benchmarks.timing import header, row


class Tagger(nn.Module):
    """The study's, on made-up sentences."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(2100, 32), nn.Linear(64, 17)
        self.rnn = nn.RNN(32, 64, nonlinearity="relu", batch_first=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.rnn(self.embedding(ids))[0])


class Encoder(nn.Module):
    """It has the shapes of BERT-base."""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, batch_first=True)
        self.layers = nn.Sequential(
            nn.Embedding(30522, 768), nn.TransformerEncoder(layer, 12), nn.Linear(768, 17)
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.layers(ids)


def shares(model: nn.Module, shape: Tuple[int, int], steps: int) -> Dict[str, float]:
    """Each part is timed inside the steps that it is a share of."""
    optimizer, pipeline = torch.optim.AdamW(model.parameters(), 1e-4), Pipeline("monitor")
    seconds = dict.fromkeys(["update", "guard", "checks", "step"], 0.0)

    def timing(part: str) -> Callable:
        def timed(stock: Callable, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            outcome = stock(*args, **kwargs)
            seconds[part] += time.perf_counter() - start
            return outcome

        return timed

    def step() -> None:
        ids = torch.randint(2100, shape)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten() % 17)
        loss.backward()
        pipeline.before_step(model, optimizer, loss=loss)
        optimizer.step()
        pipeline.after_step()

    for _ in range(4):  # The checks look at each of the first few.
        step()
    checks = pipeline.checks
    for name in ("before_clipping", "before_optimizer_step", "on_step_end"):
        pipeline.patches.add(checks, name, timing("checks"))
    pipeline.patches.add(backward_hooks, "_call", timing("checks"))
    for name in ("note_pass", "_note_end"):
        stock = getattr(GradientHistory, name)
        setattr(GradientHistory, name, partialmethod(partial(timing("checks"), stock)))
        pipeline.patches.on_removal(partial(setattr, GradientHistory, name, stock))
    for name in ("begin", "end"):
        pipeline.patches.add(pipeline.callbacks["rate"].meter, name, timing("update"))
    pipeline.patches.add(pipeline.callbacks["guard"], "after_optimizer_step", timing("guard"))
    for _ in range(steps):
        timing("step")(step)
    start = time.perf_counter()
    pipeline.snapshot()
    snapshot = (time.perf_counter() - start) / (seconds["step"] / steps)
    pipeline.close()
    return {**{key: seconds[key] / seconds["step"] for key in seconds}, "snapshot": snapshot}


def main() -> None:
    columns = "The update's measure", "The guard", "The checks", "One snapshot"
    header("As a share of a step", "Model", *columns)
    for name, model, shape, steps in [
        ("The study's tagger", Tagger, (16, 12), 520),
        ("BERT-base", Encoder, (8, 64), 16),
    ]:
        found = shares(model(), shape, steps)
        row(name, *(f"{found[key]:.2%}" for key in ("update", "guard", "checks", "snapshot")))
