"""What it costs to look inside a transformer, as a share of its training step."""

import math
from functools import partial
from typing import Any, Callable, Dict

import torch

from allennlp_clip import attach
from benchmarks.timing import header, race, row

_BLOCKS: Dict[str, Dict[str, Any]] = {
    "nothing": {},
    "a step that records its layers": {"log_activations_every": 1},
    "a step between two such": {"log_activations_every": 10**6},
    "`max_attention_logit`": {"max_attention_logit": 100},
}


def _step(more: Dict[str, Any]) -> Callable[[], None]:
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4)
    optimizer, states = torch.optim.AdamW(model.parameters(), 1e-4), torch.randn(8, 128, 128)
    return partial(
        _train, model, optimizer, states, attach({"type": "auto", **more}, model, optimizer)
    )


def _train(model: Any, optimizer: Any, states: torch.Tensor, pipeline: Any) -> None:
    optimizer.zero_grad()
    (loss := (model(states) * states).mean()).backward()
    pipeline.observe(loss)
    optimizer.step()


def _thousand_steps(first_input: float) -> None:
    """Of a model of many small modules, on which a search for a NaN costs the most."""
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(10)))
    optimizer, states = torch.optim.SGD(model.parameters(), 1e-4), torch.randn(8, 8)
    pipeline = attach("auto", model, optimizer)
    _train(model, optimizer, states * first_input, pipeline)
    for _ in range(1000):
        _train(model, optimizer, states, pipeline)
    pipeline.close()


def main() -> None:
    times = race({name: _step(more) for name, more in _BLOCKS.items()}, rounds=40)
    header("Looking inside the model", "Looking at", "ms", "Times a step under `auto`")
    for name in _BLOCKS:
        row(name, times.ms(name), f"{times.ratio(name, 'nothing'):.3f}")
    runs = {"healthy": partial(_thousand_steps, 1.0), "NaN": partial(_thousand_steps, math.nan)}
    ratio = race(runs, rounds=7, warmup=1).ratio("NaN", "healthy")
    print(f"\nAfter one NaN, the next 1,000 steps take {ratio:.3f} times as long.")
