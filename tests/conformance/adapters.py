"""How each framework carries out a plan. A new adapter joins the suite by being added here."""

from importlib.util import find_spec
from typing import Callable, NamedTuple, Tuple

import pytest
import torch

from allennlp_clip import BackwardClipping, attach
from allennlp_clip.gradients.tensors.compat import TORCH
from tests.conformance.plan import DEVICE, SplitPlan, Trained
from tests.support.engines import start_deepspeed, zero_config
from tests.support.pretend import pretend_devices
from tests.support.processes import on_ranks
from tests.support.tensors import real_scaler


def new_scaler(plan):
    make = real_scaler if DEVICE == "cpu" else torch.cuda.amp.GradScaler
    return make(init_scale=64.0) if plan.scaled else None


def own_loop(plan, model, optimizers, pipelines, backward, step):
    schedulers = [plan.scheduler(getattr(each, "optimizer", each)) for each in optimizers]
    parts, path = [model, *optimizers, *schedulers], plan.folder / "checkpoint.pt"
    if plan.resume:
        for part, state in zip(parts, torch.load(path)):
            part.load_state_dict(state)
    for i, batch in list(enumerate(plan.batches, 1))[2 * plan.save_at if plan.resume else 0 :]:
        loss = model(*batch) / 2
        for pipeline in pipelines:
            pipeline.observe(loss)
        backward(loss)
        if i % 2 == 0:
            step()
            for optimizer, scheduler in zip(optimizers, schedulers):
                optimizer.zero_grad()
                scheduler.step()
        if i / 2 == plan.save_at:
            plan.folder.mkdir(parents=True, exist_ok=True)
            torch.save([part.state_dict() for part in parts], path)
    for pipeline in pipelines:
        pipeline.close()
    return Trained(model, optimizers[0], pipelines and pipelines[0])


def attach_each(plan, model, optimizers, scaler=None):
    blocks = [plan.block] * len(optimizers) if plan.block else []
    return [attach(b, model, each, scaler, plan.folder) for b, each in zip(blocks, optimizers)]


def plain(plan):
    def step():
        for optimizer in optimizers:
            scaler.step(optimizer) if scaler else optimizer.step()
        scaler and scaler.update()

    def backward(loss):
        (scaler.scale(loss) if scaler else loss).backward()

    (model, optimizers), scaler = plan.build(), new_scaler(plan)
    pipelines = attach_each(plan, model, optimizers, scaler)
    return own_loop(plan, model, optimizers, pipelines, backward, step)


def one_gpu(plan):
    return _on_pretend_devices(plan, "cuda:0")


def two_gpus(plan):
    return _on_pretend_devices(plan, "cuda:1")


def cpu_offload(plan):
    return _on_pretend_devices(plan, "cpu")


def _on_pretend_devices(plan, device_of_the_last_layer):
    with pretend_devices():
        return plain(SplitPlan(**vars(plan), elsewhere=device_of_the_last_layer))


def accelerate(plan):
    from accelerate import Accelerator, state

    # It is one for the whole process, and remembers any Trainer that stopped in mid-epoch.
    state.GradientState._reset_state()
    accelerator, (model, optimizers) = Accelerator(cpu=DEVICE == "cpu"), plan.build()
    accelerator.scaler = new_scaler(plan)
    model, *optimizers = accelerator.prepare(model, *optimizers)
    pipelines = attach_each(plan, model, optimizers)  # It is for us to find the scaler.
    return own_loop(plan, model, optimizers, pipelines, accelerator.backward, each_of(optimizers))


def fabric(plan):
    from lightning.fabric import Fabric, plugins

    precision = plan.scaled and plugins.MixedPrecision("16-mixed", DEVICE, new_scaler(plan))
    made = Fabric(accelerator=DEVICE, devices=1, plugins=precision or None)
    model, optimizers = plan.build()
    optimizers = [made.setup_optimizers(each) for each in optimizers]
    pipelines = attach_each(plan, model, optimizers)
    return own_loop(plan, model, optimizers, pipelines, made.backward, each_of(optimizers))


def each_of(optimizers):
    return lambda: [optimizer.step() for optimizer in optimizers]


def fused_back_pass(plan):
    def step(parameter):
        if clipping is None or clipping.clip_parameter(parameter, optimizers[parameter]):
            optimizers[parameter].step()
        parameter.grad = None

    model, path = plan.new_model().to(DEVICE), plan.folder / "checkpoint.pt"
    optimizers = {p: plan.new_optimizer([p]) for p in model.parameters()}
    clipping = plan.block and BackwardClipping(plan.block, model, plan.folder)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    parts = [model, *filter(None, [clipping])]
    for part, state in zip(parts, torch.load(path) if plan.resume else ()):
        part.load_state_dict(state)
    for i, batch in list(enumerate(zip(*plan.data), 1))[plan.save_at if plan.resume else 0 :]:
        loss = model(*(each.to(DEVICE) for each in batch))
        loss.backward()
        clipping and clipping.end_step(loss)
        if i == plan.save_at:
            torch.save([part.state_dict() for part in parts], path)
    clipping and clipping.close()
    return Trained(model, None, clipping)


def lightning(plan, callbacks=(), **more):
    import lightning.pytorch as pl

    from allennlp_clip.frameworks.lightning import GradientClipping

    model, optimizers = plan.build()
    rest, path = plan.batches[2 * plan.save_at if plan.resume else 0 :], plan.folder / "saved.ckpt"

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = model, not plan.two_optimizers

        def training_step(self, batch, index):
            if self.automatic_optimization:
                return model(*batch)
            self.manual_backward(model(*batch) / 2)
            for optimizer in self.optimizers() if index % 2 else ():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            schedulers = [{"scheduler": plan.scheduler(o), "interval": "step"} for o in optimizers]
            return optimizers, schedulers if self.automatic_optimization else []

        def train_dataloader(self):
            """The checkpoint is at the end of the first of two epochs."""
            cut = 0 if plan.resume else 2 * (plan.save_at or 0)
            own = rest[:cut] if cut and not self.current_epoch else rest[cut:]
            return torch.utils.data.DataLoader(own, None)

        def on_train_epoch_end(self):
            if plan.save_at and self.current_epoch == 0:
                self.trainer.save_checkpoint(path)

    clipping = [GradientClipping(plan.block, plan.folder)] if plan.block else []
    precision = plan.scaled and pl.plugins.MixedPrecision("16-mixed", DEVICE, new_scaler(plan))
    quiet = ["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"]
    pl.Trainer(
        accelerator=DEVICE,
        devices=1,
        max_epochs=2 if plan.save_at else 1,
        accumulate_grad_batches=1 if plan.two_optimizers else 2,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[*clipping, *callbacks],
        plugins=precision or None,
        **dict.fromkeys(quiet, False),
        **more,
    ).fit(Module(), ckpt_path=path if plan.resume else None)
    return Trained(model, optimizers[0], clipping and clipping[0].pipelines[0])


class Outputs(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, weight, labels=None):
        return {"loss": self.net(x, weight)}


def huggingface(plan, **more):
    from allennlp_clip.frameworks.huggingface import attach
    from tests.frameworks.test_huggingface import InOrder, new_arguments

    model, (optimizer,) = plan.build()
    saving = {"save_steps": plan.save_at} if plan.save_at else {"save_strategy": "no"}
    where = {"use_cpu": DEVICE == "cpu", "dataloader_pin_memory": False}
    limit = {} if plan.own_limit else {"max_grad_norm": 0}
    settings = {"logging_strategy": "no", **limit, **where, **saving, **more}
    trainer = InOrder(
        Outputs(model),
        new_arguments(plan.folder, **settings),
        train_dataset=[{"x": x, "weight": w} for batch in plan.batches for x, w in zip(*batch)],
        eval_dataset=[{"x": x, "weight": w, "labels": 0} for x, w in zip(*plan.batches[0])],
        optimizers=(optimizer, plan.scheduler(optimizer)),
    )
    trainer.accelerator.scaler = scaler = new_scaler(plan)
    if scaler:  # As under `fp16=True`, which makes no scaler on the CPU.
        trainer.accelerator.unscale_gradients = lambda: scaler.unscale_(optimizer)
    pipeline = plan.block and attach(plan.block, trainer)
    checkpoint = str(plan.folder / f"checkpoint-{plan.save_at}") if plan.resume else None
    trainer.train(resume_from_checkpoint=checkpoint)
    pipeline and pipeline.close()
    return Trained(model, optimizer, pipeline)


def deepspeed(plan, stage=2):
    from allennlp_clip.frameworks.deepspeed import attach

    model, (optimizer,) = plan.build()
    limit = {} if plan.own_limit else {"gradient_clipping": 0}
    config = zero_config(stage, **limit, train_micro_batch_size_per_gpu=2)
    given = {"optimizer": optimizer, "lr_scheduler": plan.scheduler(optimizer), "config": config}
    engine = start_deepspeed(DEVICE).initialize(model=model, **given)[0]
    if plan.scaled:  # It refuses fp16 on this CPU, but its loss scaler works in any type.
        from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

        engine.optimizer.loss_scaler = DynamicLossScaler(
            init_scale=64.0,
            scale_window=1000,
            min_scale=1,
            delayed_shift=1,
            consecutive_hysteresis=False,
        )
    pipeline = plan.block and attach(plan.block, engine, plan.folder)
    if plan.resume:
        engine.load_checkpoint(plan.folder)
    for i, batch in list(enumerate(plan.batches, 1))[2 * plan.save_at if plan.resume else 0 :]:
        engine.backward(engine(*batch))
        engine.step()
        if i / 2 == plan.save_at:
            engine.save_checkpoint(plan.folder)
    pipeline and pipeline.close()
    gathered = plan.new_model()
    with start_deepspeed(DEVICE).zero.GatheredParameters(list(model.parameters())):
        gathered.load_state_dict(model.state_dict())
    return Trained(gathered, optimizer, pipeline)


def allennlp(plan, checkpointer=None, **more):
    from allennlp.data import Vocabulary
    from allennlp.models import Model
    from allennlp.training import Checkpointer
    from allennlp.training.learning_rate_schedulers import LearningRateScheduler

    from allennlp_clip import ClippingGradientDescentTrainer, GradientClipper
    from tests.support.trainers import Batches

    class Wrapped(Model):
        def __init__(self):
            super().__init__(Vocabulary())
            self.net = model

        def forward(self, x, weight):
            return {"loss": model(x, weight)}

    class Rows(Batches):
        def __iter__(self):
            return ({"x": x, "weight": weight} for x, weight in self.gradients)

    class Exponential(LearningRateScheduler):
        def step(self, metric=None):
            pass

        def step_batch(self, batch_num_total=None):
            optimizer.param_groups[0]["lr"] *= plan.gamma if batch_num_total > 1 else 1

    class Once(Checkpointer):
        def maybe_save_checkpoint(self, trainer, epochs, batches):
            if (epochs, batches) == (0, plan.save_at):
                self.save_checkpoint(trainer)

    model, (optimizer,) = plan.build()
    plan.folder.mkdir(parents=True, exist_ok=True)
    for stale in () if plan.resume else plan.folder.glob("*_state_*.th"):
        stale.unlink()
    trainer = ClippingGradientDescentTrainer(
        Wrapped(),
        optimizer,
        Rows(plan.batches),
        num_epochs=1,
        cuda_device=-1 if DEVICE == "cpu" else 0,
        serialization_dir=str(plan.folder),
        checkpointer=checkpointer or Once(str(plan.folder)),
        learning_rate_scheduler=Exponential(optimizer),
        num_gradient_accumulation_steps=2,
        enable_default_callbacks=False,
        run_confidence_checks=False,
        gradient_clipper=plan.block and GradientClipper.from_config(plan.block),
        **more,
    )
    trainer._scaler = new_scaler(plan)
    trainer.train()
    return Trained(model, optimizer, getattr(trainer, "clipping_pipeline", None))


PRETEND = one_gpu, two_gpus, cpu_offload


class Adapter(NamedTuple):
    train: Callable
    package: str = "torch"
    lacks: Tuple[str, ...] = ()

    @property
    def name(self):
        return self.train.__name__

    @property
    def is_on_a_gpu(self):
        return DEVICE != "cpu" or self.train in PRETEND

    def missing_for(self, scenario):
        """A scenario may also need an adapter that lacks something, as in "no whole steps"."""
        needed = getattr(scenario, "needs", ())
        absent = [each for each in needed if each.startswith("no ") and each[3:] not in self.lacks]
        return [each for each in needed if each in self.lacks] + absent


ADAPTERS = [
    Adapter(plain, lacks=("a limit of its own",)),
    *(
        Adapter(train, lacks=("a limit of its own",))
        for train in PRETEND
        if DEVICE == "cpu" and TORCH >= (2, 6)
    ),
    Adapter(accelerate, "accelerate", lacks=("a limit of its own",)),
    Adapter(fabric, "lightning", lacks=("a limit of its own",)),
    Adapter(
        fused_back_pass,
        lacks=(
            "whole steps",
            "scaler",
            "two optimizers",
            "backward passes of its own",
            "a limit of its own",
        ),
    ),
    Adapter(lightning, "lightning"),
    Adapter(huggingface, "accelerate", lacks=("two optimizers",)),
    Adapter(
        deepspeed,
        "deepspeed",
        lacks=("two optimizers", "parameters that can be copied", "backward passes of its own"),
    ),
    # Under a scaler the stock trainer sums the accumulated batches, and ours takes their mean.
    Adapter(allennlp, "allennlp", lacks=("two optimizers", "stock scaler")),
]


def every_adapter(scenarios):
    """A test that runs each scenario, a function of an adapter and a folder, on each adapter."""
    cases, names = [], []
    for adapter in ADAPTERS:
        # DeepSpeed needs a process of its own, which is slow to start, so one runs all that apply.
        shared = [s for s in scenarios if adapter.train is deepspeed and not adapter.missing_for(s)]
        for chosen in [*([s] for s in scenarios if s not in shared), *filter(None, [shared])]:
            marks = [] if adapter.train in (plain, fused_back_pass) else [pytest.mark.slow]
            cases.append(pytest.param(adapter, chosen, marks=marks))
            names.append(f"{adapter.name}-{'all' if chosen is shared else chosen[0].__name__}")

    @pytest.mark.parametrize("adapter, chosen", cases, ids=names)
    def test(tmp_path, adapter, chosen):
        if not find_spec(adapter.package) or (adapter.train is fused_back_pass and TORCH < (2, 1)):
            pytest.skip(f"needs {adapter.package}")
        for feature in adapter.missing_for(chosen[0]):
            pytest.skip(f"{chosen[0].__name__} needs {feature}, unlike {adapter.name}")
        run = _in_a_process if adapter.train is deepspeed else _run
        run(0, adapter, chosen, tmp_path)

    return test


def needs(*features):
    return lambda scenario: setattr(scenario, "needs", features) or scenario


def _in_a_process(rank, adapter, scenarios, folder):
    """Its process group must not outlive the test."""
    on_ranks(_run, folder, 1, adapter, scenarios, folder)


def _run(rank, adapter, scenarios, folder):
    for scenario in scenarios:
        (folder / scenario.__name__).mkdir()
        scenario(adapter, folder / scenario.__name__)
