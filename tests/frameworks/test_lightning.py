import csv
import json
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from allennlp_clip import ConfigurationError
from allennlp_clip.reporting.sources import Source
from tests.support import oracle
from tests.support.logs import clip_report, column, steps
from tests.support.oracle import BLOCKS, LR, Net
from tests.support.processes import on_ranks
from tests.support.tensors import NORM, WITH_TEXT, close, real_scaler

pl = pytest.importorskip("lightning.pytorch")

from allennlp_clip.frameworks.lightning import GradientClipping

pytestmark = pytest.mark.slow

DATA = oracle.rows(nan=2)


class Module(pl.LightningModule):
    def __init__(self, fused: bool = False):
        super().__init__()
        self.net, self.fused = Net(), fused
        self.first, self.second = self.net.first, self.net.second
        del self.net._modules["first"], self.net._modules["second"]
        vars(self.net).update(first=self.first, second=self.second)

    def training_step(self, batch):
        with torch.autocast("cpu", enabled=False):
            return self.net(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR, fused=self.fused)

    def train_dataloader(self):
        """Each epoch is three steps, of two batches of two rows, or one for each of two ranks."""
        x, weight = (each[3 * self.current_epoch :][:3] for each in DATA)
        batches = list(zip(x.reshape(-1, 2, 3), weight.reshape(-1, 2)))
        return torch.utils.data.DataLoader(
            batches[self.global_rank :: self.trainer.world_size], None
        )


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        with torch.autocast("cpu", enabled=False):
            self.manual_backward(super().training_step(batch) / 2)
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


def new_trainer(folder, block, scaled=False, **more):
    plugins = pl.plugins.MixedPrecision("16-mixed", "cpu", real_scaler()) if scaled else None
    settings = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "accumulate_grad_batches": 2,
        "reload_dataloaders_every_n_epochs": 1,
        "log_every_n_steps": 3,
        "logger": pl.loggers.CSVLogger(folder),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "callbacks": [
            GradientClipping(block, describe_batch=lambda batch: map(str, batch[1].tolist()))
        ],
        "plugins": plugins,
    }
    return pl.Trainer(**{**settings, **more})


def logged(folder, version=0):
    return steps(folder / "lightning_logs" / f"version_{version}")


@pytest.mark.parametrize("rule", BLOCKS)
@pytest.mark.parametrize("way", ["fused", "manual scaler"])
def test_matches_float64_across_a_resume(tmp_path, rule, way):
    def fit(epochs, checkpoint=None):
        module = Manual() if "manual" in way else Module(way == "fused")
        more = {"accumulate_grad_batches": 1} if "manual" in way else {}
        trainer = new_trainer(tmp_path, BLOCKS[rule], True, max_epochs=epochs, **more)
        trainer.fit(module, ckpt_path=checkpoint)
        return module, trainer.checkpoint_callback.best_model_path

    module, _ = fit(2, fit(1)[1])
    oracle.assert_matches(rule, DATA, module.parameters(), logged(tmp_path, 1))
    assert [line["epoch"] for line in logged(tmp_path, 1)] == [0, 0, 0, 1, 1, 1]


def test_a_callback_starts_afresh_in_a_new_run_and_goes_on_in_a_longer_one(tmp_path):
    callbacks = [GradientClipping(BLOCKS["autoclip"])]
    for fold in range(2):
        module, trainer = Module(), new_trainer(tmp_path, NORM, callbacks=[*callbacks])
        for epochs in (1, 2):
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(module)
        oracle.assert_matches("autoclip", DATA, module.parameters(), logged(tmp_path, fold))


@pytest.mark.parametrize("has_cycle", [False, True])
def test_no_hyperparameter_stops_a_run_from_finishing(tmp_path, has_cycle):
    module, odd = Module(), {(1, 2): 3, "weights": torch.ones(2)}
    module.hparams.update(odd=odd, width=5)
    if has_cycle:
        odd["again"] = odd
    quiet = {"logger": False, "enable_checkpointing": False, "default_root_dir": tmp_path}
    new_trainer(tmp_path, NORM, **quiet).fit(module)
    (run,) = Source(str(tmp_path)).read()
    assert run.finished and run.settings.get("width") == (None if has_cycle else 5)


def test_its_loggers_and_the_report(tmp_path, capsys):
    new_trainer(tmp_path, {**NORM, **WITH_TEXT}).fit(Module())
    folder = tmp_path / "lightning_logs" / "version_0"
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    norms = column(folder, "norm")
    assert [float(row["gradient_clipping/norm_max"]) for row in rows] == approx(
        [max(norms[0], norms[2]), norms[3]]
    )
    capsys.readouterr()
    clip_report(folder, "--json")
    (report,) = json.loads(capsys.readouterr().out)["runs"]
    assert report["outcome"] == "finished"
    assert {"nan", "400.0"} < {suspect["text"] for suspect in report["suspects"]}


@pytest.mark.parametrize("scaled", [False, True])
def test_a_training_step_that_returns_none(tmp_path, scaled):
    class Passing(Module):
        def training_step(self, batch, index):
            return None if index in (2, 3) else super().training_step(batch)

    module = Passing()
    new_trainer(tmp_path, BLOCKS["autoclip"], scaled).fit(module)
    kept = [each[[0, 2, 3, 5]] for each in DATA]
    oracle.assert_matches("autoclip", kept, module.parameters(), logged(tmp_path))


def test_each_optimizer_has_a_clipper_and_a_log(tmp_path):
    class Two(Manual):
        def training_step(self, batch, index):
            self.manual_backward(Module.training_step(self, batch) / 2)
            for optimizer in self.optimizers() if index % 2 else ():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), LR) for part in (self.first, self.second)]

    module = Two()
    new_trainer(tmp_path, BLOCKS["autoclip"], accumulate_grad_batches=1).fit(module)
    oracle.assert_matches("layers", DATA, module.parameters(), None)
    second = steps(tmp_path / "lightning_logs" / "version_0" / "optimizer_1")
    norms = [
        a["norm"] and (a["norm"] ** 2 + b["norm"] ** 2) ** 0.5
        for a, b in zip(logged(tmp_path), second)
    ]
    assert norms == close([line["norm"] for line in oracle.train("layers", DATA)[1]], rel=1e-4)


class Sharded(Module):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (self.first, self.second):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def two_ranks(rank, tmp_path, way):
    for rule in BLOCKS:
        for epochs in (1, 2):
            module = Module() if way == "ddp" else Sharded()
            strategy = "ddp" if way == "ddp" else pl.strategies.ModelParallelStrategy(2, 1)
            more = {"devices": 2, "strategy": strategy, "accumulate_grad_batches": 1}
            trainer = new_trainer(tmp_path / rule, BLOCKS[rule], max_epochs=epochs, **more)
            trainer.fit(module, ckpt_path=tmp_path / rule / "saved" if epochs == 2 else None)
            trainer.save_checkpoint(tmp_path / rule / ("saved" if epochs == 1 else "later"))
        weights = [p.full_tensor() if way != "ddp" else p for p in module.parameters()]
        oracle.assert_matches(rule, DATA, weights, logged(tmp_path / rule, 1))


@pytest.mark.parametrize("way", ["ddp", "model parallel"])
def test_two_ranks(tmp_path, way):
    on_ranks(two_ranks, tmp_path, 2, tmp_path, way)


def test_spawned_ranks(tmp_path):
    module, callbacks = Module(), [GradientClipping(BLOCKS["skip"])]
    more = {"devices": 2, "strategy": "ddp_spawn", "accumulate_grad_batches": 1}
    with mock.patch.dict(os.environ):  # Lightning leaves its port there.
        new_trainer(tmp_path, NORM, callbacks=callbacks, **more).fit(module)
    oracle.assert_matches("skip", DATA, module.parameters(), logged(tmp_path))


def test_a_block_in_the_command_lines_yaml(tmp_path):
    from lightning.pytorch.cli import LightningCLI

    (tmp_path / "config.yaml").write_text(f"""
trainer:
  accelerator: cpu
  max_epochs: 2
  accumulate_grad_batches: 2
  reload_dataloaders_every_n_epochs: 1
  default_root_dir: {tmp_path}
  callbacks:
    - class_path: allennlp_clip.frameworks.lightning.GradientClipping
      init_args:
        block: {{type: autoclip, percentile: 30}}
""")
    with mock.patch.object(sys, "argv", ["main", "fit", "--config", str(tmp_path / "config.yaml")]):
        module = LightningCLI(Module).model
    oracle.assert_matches("autoclip", DATA, module.parameters(), logged(tmp_path))


@pytest.mark.parametrize("algorithm, key", [(None, "max_norm"), ("value", "clip_value")])
def test_its_own_clipping_is_refused_with_the_equivalent_block(tmp_path, algorithm, key):
    class ByHand(Manual):
        def training_step(self, batch, index):
            self.clip_gradients(self.optimizers(), 0.5, algorithm)

    own = {"gradient_clip_val": 0.5, "gradient_clip_algorithm": algorithm}
    for module, more in [(Module(), own), (ByHand(), {"accumulate_grad_batches": 1})]:
        with pytest.raises(ConfigurationError, match=f'"{key}": 0.5'):
            new_trainer(tmp_path, NORM, **more).fit(module)


def test_what_cannot_be_right_is_refused_by_name(tmp_path):
    class Configuring(Module):
        def configure_gradient_clipping(self, *args, **kwargs):
            pass

    class XLAStrategy(pl.strategies.SingleDeviceStrategy):
        """The real one refuses the CPU before any callback runs."""

    with pytest.raises(ConfigurationError, match="configure_gradient_clipping"):
        new_trainer(tmp_path, NORM).fit(Configuring())
    with pytest.raises(ConfigurationError, match="XLAStrategy"):
        new_trainer(tmp_path, NORM, strategy=XLAStrategy()).fit(Module())


QUIET = {"logger": False, "enable_checkpointing": False}


def test_an_optimizer_that_goes_round_lightning_is_noticed(tmp_path, caplog):
    class Bypassing(Manual):
        def training_step(self, batch, index):
            self.manual_backward(Module.training_step(self, (batch[0], torch.ones(2))))
            self.optimizers(use_pl_optimizer=False).step()

    new_trainer(tmp_path, NORM, accumulate_grad_batches=1).fit(Bypassing())
    assert caplog.text.count("use_pl_optimizer=False") == 1


def test_the_modules_own_hook_comes_first(tmp_path):
    class Multiplying(Module):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad *= 10

    ours, stock = Multiplying(), Multiplying()
    new_trainer(tmp_path, NORM, max_steps=1).fit(ours)
    new_trainer(tmp_path, NORM, max_steps=1, callbacks=[], gradient_clip_val=1).fit(stock)
    assert all(torch.allclose(a, b) for a, b in zip(ours.parameters(), stock.parameters()))


def test_the_search_for_a_rate_is_clipped(tmp_path):
    class Tuned(Module):
        lr = LR

        def train_dataloader(self):
            return torch.utils.data.DataLoader(list(zip(*oracle.rows(60))), None)

    def losses(**more):
        trainer = new_trainer(tmp_path, NORM, default_root_dir=tmp_path, **QUIET, **more)
        search = pl.tuner.Tuner(trainer).lr_find(Tuned(), min_lr=1e-3, max_lr=10, num_training=30)
        return search.results["loss"]

    assert losses() == approx(losses(callbacks=[], gradient_clip_val=1), rel=1e-3)


def test_a_checkpoint_that_was_only_tested_is_not_the_next_fits(tmp_path):
    class Tested(Module):
        def test_step(self, batch):
            pass

    earlier, callbacks = (
        new_trainer(tmp_path, BLOCKS["autoclip"]),
        [GradientClipping(BLOCKS["autoclip"])],
    )
    earlier.fit(Module())
    path = earlier.checkpoint_callback.best_model_path
    new_trainer(tmp_path, NORM, callbacks=[*callbacks], **QUIET).test(Tested(), [[0]], path)
    new_trainer(tmp_path, NORM, callbacks=callbacks).fit(module := Module())
    oracle.assert_matches("autoclip", DATA, module.parameters(), logged(tmp_path, 1))


def test_a_sharded_scaler_and_a_loss_in_half_precision(tmp_path):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    class Half(Module):
        def training_step(self, batch):
            return super().training_step((batch[0], torch.ones(2))).half() / 100 + 50

    def train(**more):
        plugins = pl.plugins.MixedPrecision("16-mixed", "cpu", ShardedGradScaler("cpu", 2.0**13))
        new_trainer(tmp_path, "monitor", plugins=plugins, **more).fit(module := Half())
        return list(module.parameters())

    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        ours, stock = train(), train(callbacks=[])
    finally:
        dist.destroy_process_group()
    assert all(map(torch.equal, ours, stock)) and not any(
        line["skipped"] for line in logged(tmp_path)
    )


def test_runs_under_a_logger_without_a_folder_have_a_log_each(tmp_path):
    class Remote(pl.loggers.Logger):
        name, save_dir, version = "project", str(tmp_path), None
        log_metrics = log_hyperparams = lambda *_, **__: None

    for version in ("a1", "b2"):
        logger = Remote()
        logger.version = version
        new_trainer(tmp_path, NORM, logger=logger).fit(Module())
    for version in ("a1", "b2"):
        assert len(steps(tmp_path / "project" / version)) == 6
        assert (tmp_path / "project" / version / "checkpoints").is_dir()


def sharded_root(rank, tmp_path):
    from torch.distributed.fsdp import fully_shard

    class Root(Module):
        def configure_model(self):
            fully_shard(self, mesh=self.device_mesh["data_parallel"])

        def forward(self, *batch):
            return self.net(*batch)

        def training_step(self, batch):
            return self(*batch)

        validation_step, val_dataloader = training_step, Module.train_dataloader

    more = {"devices": 2, "strategy": pl.strategies.ModelParallelStrategy(2, 1)}
    new_trainer(tmp_path, BLOCKS["layers"], accumulate_grad_batches=1, **more).fit(Root())
    oracle.assert_matches("layers", DATA, [], logged(tmp_path))
    assert list(logged(tmp_path)[0]["parts"]) == ["first", "second"]


def test_a_sharded_root_after_the_sanity_check(tmp_path):
    on_ranks(sharded_root, tmp_path, 2, tmp_path)


def test_an_average_of_the_weights_is_the_same_in_either_order(tmp_path):
    class Ruinous(Module):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1)

    found = []
    for order in (1, -1):
        callbacks = [pl.callbacks.WeightAveraging(), GradientClipping({"type": "auto"})][::order]
        module = Ruinous()
        new_trainer(tmp_path, NORM, callbacks=callbacks, enable_checkpointing=False).fit(module)
        found.append(torch.cat([p.detach().flatten() for p in module.parameters()]))
    assert torch.equal(*found)
