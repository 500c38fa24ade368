"""What each framework's adapter adds to a step, beyond the clipper's own call."""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from typing import Any, Callable, Dict, List
from unittest import mock

import torch

import allennlp_clip
from allennlp_clip.gradients.update import UpdateMeter
from benchmarks.timing import header, row

STEPS = 300


class Net(torch.nn.Sequential):
    """40 small tensors."""

    def __init__(self) -> None:
        super().__init__(*(torch.nn.Linear(8, 8) for _ in range(20)))

    def forward(self, inputs: torch.Tensor, labels: Any = None) -> Dict[str, torch.Tensor]:
        return {"loss": super().forward(inputs).square().mean()}


class Stopwatch:
    """Times the adapter's hooks, less the clipper's call and the framework's work inside them."""

    def __init__(self) -> None:
        self.clipper = allennlp_clip.NormClipper(1e-3)
        self.seconds: Dict[int, float] = defaultdict(float)
        self.clipper.__class__ = type(
            "Timed",
            (type(self.clipper),),
            {"__call__": self.timed(type(self.clipper).__call__, -1)},
        )

    def timed(self, function: Callable, sign: int = 1) -> Callable:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds[self.clipper.completed_steps] += sign * (time.perf_counter() - start)

        return timed

    def wrap(self, owner: Any, names: List[str], sign: int = 1) -> None:
        for name in names:
            setattr(owner, name, self.timed(getattr(owner, name), sign))


def plain(watch: Stopwatch, folder: str) -> None:
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    watch.wrap(optimizer, ["step"], -1)
    clipping = allennlp_clip.attach(watch.clipper, model, optimizer, log_dir=folder)
    watch.wrap(optimizer, ["step"])
    watch.wrap(clipping, ["observe"])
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
    watch.wrap(
        callback,
        ["on_train_batch_start", "_before_backward", "_after_closure", "on_train_batch_end"],
    )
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
    for sign in (-1, 1):
        if sign == 1:
            attach(watch.clipper, trainer)
        watch.wrap(trainer, ["training_step"], sign)
        watch.wrap(trainer.accelerator, ["backward"], sign)
    watch.wrap(
        trainer.callback_handler.callbacks[-1], ["on_pre_optimizer_step", "on_optimizer_step"]
    )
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
    watch.wrap(engine, ["backward", "_take_model_step"], -1)
    attach(watch.clipper, engine, folder)
    watch.wrap(engine, ["backward", "_take_model_step"])
    for inputs in torch.randn(STEPS, 4, 8):
        engine.backward(engine(inputs)["loss"])
        engine.step()


def time_adapter(run: Callable[[Stopwatch, str], None]) -> List[str]:
    """In ms: all that it adds, and the same less the measuring of the update."""
    watch, measuring = Stopwatch(), Stopwatch()
    measuring.clipper = watch.clipper
    timed_end = measuring.timed(UpdateMeter.end)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(UpdateMeter, "end", timed_end):
        run(watch, folder)
    rest = [seconds - measuring.seconds[step] for step, seconds in watch.seconds.items()]
    return [f"{1e3 * statistics.median(each):.2f}" for each in (watch.seconds.values(), rest)]


def main() -> None:
    adapters = {
        "Plain torch": plain,
        "Lightning": lightning,
        "Hugging Face": accelerate,
        "DeepSpeed": deepspeed,
    }
    found = {
        name: time_adapter(run)
        for name, run in adapters.items()
        if run is plain or find_spec(run.__name__)
    }
    title = "What an adapter adds to a step, its log and its guard included, in ms"
    header(title, "Framework", "In all", "Without measuring the update")
    for name, figures in found.items():
        row(name, *figures)
