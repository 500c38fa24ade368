"""What each framework's adapter adds to a step, here and at the last release."""

import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, Dict, List
from unittest import mock

import torch

import allennlp_clip
from allennlp_clip.patching import Patch
from benchmarks.timing import header, row

RELEASE = "49a87c7"
STEPS = 600
_ROUNDS = 5
_ROOT = Path(__file__).resolve().parents[1]


class Net(torch.nn.Sequential):
    """40 small tensors."""

    def __init__(self) -> None:
        super().__init__(*(torch.nn.Linear(8, 8) for _ in range(20)))

    def forward(self, inputs: torch.Tensor, labels: Any = None) -> Dict[str, torch.Tensor]:
        return {"loss": super().forward(inputs).square().mean()}


class Stopwatch:
    """Charges each moment of a step to the "adapter", the clipper's "call" or the "framework"."""

    def __init__(self) -> None:
        self.steps: List[Counter] = [Counter()]
        self._owners, self._since = ["framework"], time.perf_counter()
        call = self.charged("call", allennlp_clip.NormClipper.__call__)

        def begin_step(*args: Any, **kwargs: Any) -> Any:
            self.steps.append(Counter())
            return call(*args, **kwargs)

        self.clipper = allennlp_clip.NormClipper(1e-3)
        self.clipper.__class__ = type("Timed", (type(self.clipper),), {"__call__": begin_step})

    def charged(self, owner: str, function: Callable) -> Callable:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._charge()
            self._owners.append(owner)
            try:
                return function(*args, **kwargs)
            finally:
                self._charge()
                self._owners.pop()

        return timed

    def patches(self) -> Any:
        """Every method that we wrap is the adapter's time, until it calls the framework's own."""
        stock = Patch.__init__

        def timed(patch: Patch, owner: Any, name: str, around: Callable) -> None:
            def inside(original: Callable, *args: Any, **kwargs: Any) -> Any:
                return adapters(self.charged("framework", original), *args, **kwargs)

            adapters = self.charged("adapter", around)
            stock(patch, owner, name, inside)

        return mock.patch.object(Patch, "__init__", timed)

    def hooks(self, owner: Any, prefix: str) -> None:
        for name in vars(type(owner)):
            if name.startswith(prefix):
                setattr(owner, name, self.charged("adapter", getattr(owner, name)))

    def _charge(self) -> None:
        earlier, self._since = self._since, time.perf_counter()
        self.steps[-1][self._owners[-1]] += self._since - earlier


def plain(watch: Stopwatch, folder: str) -> None:
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    clipping = allennlp_clip.attach(watch.clipper, model, optimizer, log_dir=folder)
    watch.hooks(clipping, "observe")
    for inputs in torch.randn(STEPS, 4, 8):
        optimizer.zero_grad()
        loss = model(inputs)["loss"]
        clipping.observe(loss)
        loss.backward()
        optimizer.step()


def lightning_module(optimizer: Callable) -> Any:
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = Net()

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            return self.net(batch)["loss"]

        def configure_optimizers(self) -> Any:
            return optimizer(self.parameters())

    return Module()


def lightning(watch: Stopwatch, folder: str) -> None:
    import lightning as pl

    from allennlp_clip.frameworks.lightning import GradientClipping

    callback = GradientClipping(watch.clipper, folder)
    watch.hooks(callback, "on_train_batch")
    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False
    )
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **quiet)
    trainer.fit(
        lightning_module(partial(torch.optim.SGD, lr=0.01)),
        torch.utils.data.DataLoader(torch.randn(4 * STEPS, 8), 4),
    )


def accelerate(watch: Stopwatch, folder: str) -> None:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from allennlp_clip.frameworks.huggingface import attach

    settings = {"max_steps": STEPS, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(folder, use_cpu=True, max_grad_norm=0, **settings)
    trainer = Trainer(Net(), arguments, train_dataset=[{"inputs": x} for x in torch.randn(64, 8)])
    trainer.remove_callback(PrinterCallback)
    attach(watch.clipper, trainer)
    watch.hooks(trainer.callback_handler.callbacks[-1], "on_")
    trainer.train()


def deepspeed(watch: Stopwatch, folder: str) -> None:
    import deepspeed

    from allennlp_clip.frameworks.deepspeed import attach

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model, zero = Net(), {"stage": 2, "reduce_bucket_size": 10_000}
    config = {"train_batch_size": 4, "zero_optimization": zero, "gradient_clipping": 0}
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.Adam(model.parameters()), config=config
    )[0]
    attach(watch.clipper, engine, folder)
    for inputs in torch.randn(STEPS, 4, 8):
        engine.backward(engine(inputs)["loss"])
        engine.step()


ADAPTERS = {
    "Plain torch": plain,
    "Lightning": lightning,
    "Hugging Face": accelerate,
    "DeepSpeed": deepspeed,
}


def time_adapter(run: Callable[[Stopwatch, str], None]) -> Dict[str, float]:
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder, watch.patches():
        run(watch, folder)
    return {
        owner: statistics.median(1e3 * step[owner] for step in watch.steps)
        for owner in ("adapter", "call")
    }


def time_package_in(folder: Path) -> Dict[str, Dict[str, float]]:
    command = [sys.executable, "-m", "benchmarks.adapters"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def _compared(now: Dict[str, float], then: Dict[str, float]) -> List[float]:
    own = [now["adapter"], then["adapter"]]
    return [*own, own[0] / own[1], sum(now.values()) / sum(then.values())]


def main() -> None:
    """The two packages take turns, each in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "allennlp_clip"], cwd=_ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        Path(folder, "benchmarks").symlink_to(_ROOT / "benchmarks")
        rounds = [(time_package_in(_ROOT), time_package_in(Path(folder))) for _ in range(_ROUNDS)]
    title = "What an adapter adds to a step, beyond the clipper's call, in ms"
    header(title, "Framework", "Now", RELEASE, "Ratio", "Ratio with the call")
    for name in rounds[0][0]:
        figures = [_compared(now[name], then[name]) for now, then in rounds]
        row(name, *(f"{statistics.median(column):.2f}" for column in zip(*figures)))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    there = {name: run for name, run in ADAPTERS.items() if run is plain or find_spec(run.__name__)}
    print(json.dumps({name: time_adapter(run) for name, run in there.items()}))
