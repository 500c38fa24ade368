"""
The host reads and collectives that we add to a whole step on two ranks.

The path that a GPU takes is driven on the CPU, so these are counts and not times.
"""

import logging
import os
import socket
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, Dict, List, Tuple
from unittest import mock

import torch
import torch.distributed as dist

import allennlp_clip
from allennlp_clip.gradients.tensors import compat, views
from benchmarks.adapters import Net, lightning_module
from benchmarks.timing import header, row

STEPS = 7
READS = ["cpu", "item", "tolist", "__bool__", "__float__"]
BLOCKS = {
    "auto": {"type": "auto"},
    "value": {"type": "value", "clip_value": 1e-4},
    "agc": {"type": "agc", "clip_factor": 1e-4},
}
Counts = Tuple[int, int, int]
"""Reads, collectives and their bytes."""


def allennlp(clipper: Any, folder: str) -> None:
    from allennlp.data import DataLoader, Vocabulary
    from allennlp.models import Model
    from allennlp.nn.parallel import TorchDdpAccelerator

    class Wrapped(Model):
        def __init__(self) -> None:
            super().__init__(Vocabulary())
            self.net = Net()

        def forward(self, inputs: torch.Tensor) -> Dict[str, torch.Tensor]:
            return self.net(inputs)

    class Batches(list, DataLoader):
        def set_target_device(self, device: torch.device) -> None:
            pass

    model, wrapped = TorchDdpAccelerator(world_size=2, cuda_device=-1).wrap_model(Wrapped())
    os.makedirs(folder, exist_ok=True)
    allennlp_clip.ClippingGradientDescentTrainer(
        model,
        torch.optim.AdamW(model.parameters()),
        Batches({"inputs": inputs} for inputs in torch.randn(STEPS, 4, 8)),
        num_epochs=1,
        serialization_dir=folder,
        cuda_device=-1,
        distributed=True,
        local_rank=dist.get_rank(),
        world_size=2,
        ddp_wrapped_model=wrapped,
        enable_default_callbacks=False,
        run_confidence_checks=False,
        gradient_clipper=clipper,
    ).train()


def ddp(clipper: Any, folder: str) -> None:
    _loop(clipper, folder, torch.nn.parallel.DistributedDataParallel(Net()))


def fsdp2(clipper: Any, folder: str) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    _loop(clipper, folder, fully_shard(Net(), mesh=init_device_mesh("cpu", (2,))))


def _loop(clipper: Any, folder: str, model: torch.nn.Module) -> None:
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    clipping = allennlp_clip.attach(clipper, model, optimizer, scaler, log_dir=folder)
    for inputs in torch.randn(STEPS, 4, 8):
        optimizer.zero_grad()
        loss = model(inputs)["loss"]
        clipping.observe(loss)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def lightning(clipper: Any, folder: str) -> None:
    import lightning as pl

    from allennlp_clip.frameworks.lightning import GradientClipping

    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=STEPS,
        barebones=True,
        callbacks=[GradientClipping(clipper, folder)],
    )
    trainer.fit(
        lightning_module(torch.optim.AdamW),
        torch.utils.data.DataLoader(torch.randn(8 * STEPS, 8), 4),
    )


def huggingface(clipper: Any, folder: str) -> None:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from allennlp_clip.frameworks.huggingface import attach

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(folder, use_cpu=True, max_grad_norm=0, max_steps=STEPS, **quiet)
    trainer = Trainer(Net(), arguments, train_dataset=[{"inputs": x} for x in torch.randn(256, 8)])
    trainer.remove_callback(PrinterCallback)
    attach(clipper, trainer)
    trainer.train()


def zero(stage: int, clipper: Any, folder: str) -> None:
    import deepspeed

    from allennlp_clip.frameworks.deepspeed import attach

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model, settings = Net(), {"stage": stage, "reduce_bucket_size": 10_000}
    config = {"train_batch_size": 8, "zero_optimization": settings, "gradient_clipping": 0}
    optimizer = torch.optim.Adam(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    attach(clipper, engine, folder)
    for inputs in torch.randn(STEPS, 4, 8):
        engine.backward(engine(inputs)["loss"])
        engine.step()


LOOPS: Dict[str, Tuple[str, Callable, List[str]]] = {
    "AllenNLP, DDP": ("allennlp", allennlp, ["auto"]),
    "Plain torch, DDP": ("torch", ddp, [*BLOCKS]),
    "Plain torch, FSDP2": ("torch", fsdp2, ["auto", "value"]),
    "Lightning, DDP": ("lightning", lightning, ["auto"]),
    "Hugging Face, DDP": ("accelerate", huggingface, ["auto"]),
    "DeepSpeed, ZeRO 0": ("deepspeed", partial(zero, 0), ["auto"]),
    "DeepSpeed, ZeRO 3": ("deepspeed", partial(zero, 3), ["auto"]),
}
"""The package that each needs, and its rules. Only whole tensors can take `agc`."""


def count(loop: Callable, block: dict, folder: str) -> Counts:
    """The median over the steps, of the calls that this package makes."""
    clipper = allennlp_clip.GradientClipper.from_config(block)
    by_step: Dict[int, Counter] = defaultdict(Counter)

    def counting(kind: str, stock: Callable) -> Callable:
        def counted(*args: Any, **kwargs: Any) -> Any:
            if sys._getframe(1).f_globals["__name__"].startswith("allennlp_clip"):
                by_step[clipper.completed_steps][kind] += 1
                if kind == "collectives":
                    by_step[clipper.completed_steps]["bytes"] += getattr(args[0], "nbytes", 0)
            return stock(*args, **kwargs)

        return counted

    spies = [(torch.Tensor, name, "reads") for name in READS]
    spies += [(dist, name, "collectives") for name in ("all_reduce", "all_gather_object")]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(views, "is_host", lambda view: False))
        for owner, name, kind in spies:
            spy = counting(kind, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, spy))
        loop(clipper, folder)
    reads, collectives, size = (
        statistics.median_high(by_step[step][kind] for step in range(1, STEPS))
        for kind in ("reads", "collectives", "bytes")
    )
    return reads, collectives, size


def measure() -> Dict[Tuple[str, str], Counts]:
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        torch.multiprocessing.spawn(_on_a_rank, (folder, port), 2)
        return torch.load(Path(folder, "counts"))


def _on_a_rank(rank: int, folder: str, port: int) -> None:
    logging.disable(logging.WARNING)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), DS_ACCELERATOR="cpu")
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    found = {
        (name, rule): count(loop, BLOCKS[rule], f"{folder}/{name} {rule}")
        for name, (package, loop, rules) in LOOPS.items()
        if find_spec(package)
        for rule in rules
    }
    if rank == 0:
        torch.save(found, Path(folder, "counts"))
    dist.barrier()
    os._exit(0)  # FSDP and DeepSpeed keep threads that would abort the interpreter's own exit.


def main() -> None:
    if compat.TORCH < (2, 6):
        print("\nThe counts on two ranks need torch 2.6.")
        return
    found = measure()
    header("A step on two ranks, of 40 tensors", "Loop", "Rule", "Reads", "Collectives", "Bytes")
    for (name, rule), counts in found.items():
        row(name, rule, *map(str, counts))
