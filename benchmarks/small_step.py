"""A whole step of a model so small that our own Python is what shows."""

import tempfile
from typing import Callable, Optional

import torch
from torch import nn

import allennlp_clip
from benchmarks.timing import header, race, row

_WIDTH, _STEPS = 64, 80


def training(log_dir: Optional[str]) -> Callable[[], None]:
    """Returns a function that takes some steps: under `auto` with a log, or else torch's limit."""
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(_WIDTH, _WIDTH), nn.ReLU())]
    model, batches = nn.Sequential(*layers[:-1]), torch.randn(_STEPS, 32, _WIDTH)
    optimizer, parameters = torch.optim.AdamW(model.parameters()), list(model.parameters())
    clipping = allennlp_clip.attach("auto", model, optimizer, log_dir=log_dir) if log_dir else None

    def take_steps() -> None:
        for batch in batches:
            optimizer.zero_grad()
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            if clipping is None:
                nn.utils.clip_grad_norm_(parameters, 1.0)
            else:
                clipping.observe(loss)
            optimizer.step()

    return take_steps


def main() -> None:
    header("A step of a four-layer MLP", "80 steps with clip_grad_norm_, in ms", "Under auto")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        times = race({"torch": training(None), "auto": training(folder)}, 25)
    torch.set_num_threads(threads)
    row(times.ms("torch"), f"{times.ratio('auto', 'torch'):.2f} times as long")
