"""Three costs that an ordinary step hides: many ranks, a skipped step and a long history."""

import math
import tracemalloc
from typing import Any, Dict, Tuple
from unittest import mock

import torch
import torch.distributed as dist

from allennlp_clip import History, NormClipper, Pipeline, Shards
from benchmarks.models import Model
from benchmarks.timing import header, race, row


def exchange(few: int, many: int) -> Tuple[Dict[int, int], Any]:
    """The bytes and the host's time of a call on 1,000 shards. The other ranks are simulated."""
    model, sizes = Model({f"p{i}": (16,) for i in range(1000)}), {}
    clipper = NormClipper(1e9)
    ranks = few

    def among_equals(buffer: torch.Tensor, *_: Any, **__: Any) -> None:
        sizes[ranks] = buffer.element_size() * len(buffer)
        buffer *= ranks

    def choose(name: str) -> None:
        nonlocal ranks
        ranks = {"few": few, "many": many}[name]

    with mock.patch.multiple(
        dist,
        create=True,
        is_initialized=lambda: True,
        get_world_size=lambda group=None: ranks,
        get_rank=lambda group=None: 0,
        get_backend_config=lambda group: "cpu:gloo",
        all_reduce=among_equals,
    ):
        calls = dict.fromkeys(["few", "many"], lambda: clipper(model.named, process_group=Shards()))
        return sizes, race(calls, 51, choose)


def skipped_step(layers: int) -> float:
    """Our part of a step whose gradients are NaN, over that of a finite one."""
    model = torch.nn.Sequential(*(torch.nn.BatchNorm1d(256) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pipeline = Pipeline({"type": "norm", "max_norm": 1, "on_divergence": "ignore"})

    def backward(name: str) -> None:
        optimizer.zero_grad()
        inputs = torch.randn(8, 256) * (math.nan if name == "skipped" else 1)
        model(inputs).square().sum().backward()

    def step() -> None:
        pipeline.before_step(model, optimizer)
        pipeline.after_step()

    return race({"finite": step, "skipped": step}, 51, backward).ratio("skipped", "finite")


def long_history(parts: int, steps: int) -> Tuple[float, float]:
    """The time of loading over that of saving, and its peak memory over the checkpoint's size."""
    block = {"type": "autoclip", "scope": "parameter"}
    pipeline = Pipeline(block)
    pipeline.clipper.state["parts"] = {
        f"p{i}": {"history": History(None, (1 + torch.rand(steps)).tolist())} for i in range(parts)
    }
    saved = pipeline.state_dict()

    def load() -> None:
        """With the first percentiles, since a history is not sorted until then."""
        resumed = Pipeline(block)
        resumed.load_state_dict(saved)
        for part in resumed.clipper.state["parts"].values():
            part["history"].percentile(10)

    times = race({"save": pipeline.state_dict, "load": load}, 11)
    tracemalloc.start()
    load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return times.ratio("load", "save"), peak / len(saved["clipper"]["rule"])


def main() -> None:
    header("Many ranks, skipped steps and long histories", "What", "Result")
    sizes, times = exchange(2, 512)
    row("1,000 shards: bytes exchanged on 2 ranks, and on 512", f"{sizes[2]} and {sizes[512]}")
    row("The host's time for that call, in ms", f"{times.ms('few')} and {times.ms('many')}")
    row("A skipped step / a finite one, with 53 batch norms", f"{skipped_step(53):.2f}")
    slowdown, memory = long_history(200, 10_000)
    row("200 histories of 10,000 norms: loading / saving", f"{slowdown:.2f}")
    row("The peak memory of loading / the checkpoint's size", f"{memory:.2f}")
