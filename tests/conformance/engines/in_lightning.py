"""Lightning's strategies. Those that insist on a GPU get a subclass that does not."""

from unittest import mock

import torch
import torch.distributed as dist

from tests.conformance.engines.cases import whole_weights
from tests.support.engines import start_deepspeed
from tests.support.oracle import Net


def lightning_fsdp(case, folder):
    import lightning.pytorch as pl
    from torch.distributed.fsdp import FullyShardedDataParallel

    class OnCpu(pl.strategies.FSDPStrategy):
        def _setup_model(self, model):
            wrapped = FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)
            return super()._setup_model(wrapped)

    trainer, net = _fit(case, folder, OnCpu(state_dict_type="sharded", **_launched()))
    with FullyShardedDataParallel.summon_full_params(trainer.strategy.model):
        return whole_weights(net.named_parameters())


def lightning_zero_2(case, folder):
    return _under_deepspeed(case, folder, 2)


def lightning_zero_3(case, folder):
    return _under_deepspeed(case, folder, 3)


def _under_deepspeed(case, folder, stage):
    import lightning.pytorch as pl

    class OnCpu(pl.strategies.DeepSpeedStrategy):
        def setup_environment(self):
            self.set_world_ranks()

    def initialize(args, **more):
        return stock(**more)  # Without the index of a GPU.

    deepspeed = start_deepspeed()
    stock, small = deepspeed.initialize, {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    strategy = OnCpu(stage=stage, overlap_comm=False, **small, **_launched())
    with mock.patch.object(deepspeed, "initialize", initialize):
        _, net = _fit(case, folder, strategy)
    with deepspeed.zero.GatheredParameters(list(net.parameters())):
        return whole_weights(net.named_parameters())


def _launched():
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    return {"cluster_environment": TorchElasticEnvironment()}


def _fit(case, folder, strategy):
    import lightning.pytorch as pl

    from allennlp_clip.frameworks.lightning import GradientClipping

    class Module(pl.LightningModule):
        """Each step is an epoch, so that a resume needs no place in the data."""

        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, _):
            return self.net(*batches[self.current_epoch])

        def configure_optimizers(self):
            return case.new_optimizer(self.parameters())

        def on_train_epoch_end(self):
            if self.global_step == case.save_at:
                self.trainer.save_checkpoint(path)

    batches, path, module = case.batches(dist.get_rank(), 2), folder / "checkpoint", Module()
    quiet = ["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"]
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=case.steps,
        use_distributed_sampler=False,
        callbacks=[GradientClipping(case.block, folder)],
        **dict.fromkeys(quiet, False),
    )
    loader = torch.utils.data.DataLoader([0])
    trainer.fit(module, loader, ckpt_path=path if case.resume else None)
    return trainer, module.net
