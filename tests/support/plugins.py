"""Models, callbacks and accelerators that test configs name."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from allennlp.data.dataset_readers import SequenceTaggingDatasetReader
from allennlp.models import Model, SimpleTagger
from allennlp.nn.parallel import DdpAccelerator, DdpWrappedModel
from allennlp.training.callbacks import TrainerCallback


def _rank():
    return dist.get_rank() if dist.is_initialized() else 0


@TrainerCallback.register("kill")
class Kill(TrainerCallback):
    """Kills the process after a step, unless it has done so in this folder before."""

    def __init__(self, serialization_dir: str, step: int):
        super().__init__(serialization_dir)
        self.step = step
        self.marker = Path(serialization_dir, "killed")
        self.armed = not self.marker.exists()

    def on_batch(self, trainer, *args, is_training, **kwargs):
        if self.armed and is_training and trainer._total_batches_completed == self.step:
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


@TrainerCallback.register("poison")
class Poison(TrainerCallback):
    """Makes one rank's gradient NaN on some steps, after any averaging between ranks."""

    def __init__(self, serialization_dir: str, steps: list, rank: int = 0):
        super().__init__(serialization_dir)
        self.steps, self.rank = steps, rank

    def on_backward(self, trainer, batch_outputs, backward_called, **kwargs):
        loss = batch_outputs["loss"]
        (trainer._scaler.scale(loss) if trainer._scaler else loss).backward()
        if _rank() == self.rank and trainer._total_batches_completed + 1 in self.steps:
            gradient = list(trainer.model.parameters())[-1].grad
            getattr(gradient, "_local_tensor", gradient)[0] = float("nan")
        return True


@TrainerCallback.register("snapshot")
class Snapshot(TrainerCallback):
    """Saves each rank's own final weights and clipper state beside the run's folder."""

    def on_epoch(self, trainer, *args, **kwargs):
        weights = {name: p.detach() for name, p in trainer.model.named_parameters()}
        for name, weight in weights.items():
            weights[name] = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        clipper = getattr(trainer, "gradient_clipper", None)
        state = {
            "weights": weights,
            "clipper": clipper and clipper.state_dict(),
            "scale": trainer._scaler and trainer._scaler.get_scale(),
            "writes_log": clipper and trainer.clipping_pipeline.logger.recorder.is_open,
        }
        torch.save(state, f"{self.serialization_dir}.rank{_rank()}")


@TrainerCallback.register("expect_sparse")
class ExpectSparse(TrainerCallback):
    def on_batch(self, trainer, *args, is_training, **kwargs):
        if is_training:
            assert next(trainer.model.parameters()).grad.is_sparse


@Model.register("spiky_tagger")
class SpikyTagger(SimpleTagger):
    """Multiplies the loss of one training batch."""

    def __init__(self, batch: int, factor: str, rank: int = 0, **kwargs):
        super().__init__(**kwargs)
        self.countdown, self.factor = batch, float(factor) if _rank() == rank else 1.0

    def forward(self, **batch):
        outputs = super().forward(**batch)
        self.countdown -= self.training
        if self.training and self.countdown == 0:
            outputs["loss"] = outputs["loss"] * self.factor
        return outputs


@Model.register("poisoned_tagger")
class PoisonedTagger(SimpleTagger):
    """Multiplies the loss of any batch that holds the word POISON."""

    def forward(self, **batch):
        outputs = super().forward(**batch)
        if any("POISON" in each["words"] for each in batch["metadata"]):
            outputs["loss"] = outputs["loss"] * 30
        return outputs


if os.environ.get("KILL_WHILE_READING"):
    SequenceTaggingDatasetReader._read = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


class _Sharded(DdpWrappedModel):
    is_sharded = True

    def state_dict(self, *args, **kwargs):
        state = self.model.state_dict(*args, **kwargs)
        return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}

    @staticmethod
    def consolidate_sharded_state(sharded_state_files):
        return torch.load(sharded_state_files[0])

    def clip_grad_norm_(self, max_norm):
        raise AssertionError("The clipper must not need the engine's own clipping.")


@DdpAccelerator.register("cpu_fsdp1")
class Fsdp1(DdpAccelerator):
    def wrap_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        return model, _Sharded(wrapped, self.local_rank, self.world_size)


@DdpAccelerator.register("cpu_fsdp2")
class Fsdp2(DdpAccelerator):
    def wrap_model(self, model):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (self.world_size,)))
        return model, _Sharded(model, self.local_rank, self.world_size)
