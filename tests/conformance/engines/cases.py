"""What every engine is asked to train, and the faults that strike it."""

import os
import signal
from contextlib import suppress
from typing import Any, NamedTuple, Optional

import torch
import torch.distributed as dist

from tests.support import oracle


class Case(NamedTuple):
    """Each step is four of `oracle.rows`, shared out among the replicas. Steps count from 1."""

    block: Any
    steps: int = 6
    rate: float = oracle.LR
    optimizer: str = "SGD"
    spike_at: Optional[int] = None
    nan_loss_at: Optional[int] = None
    """On the last row, and so on one replica."""
    nan_weights_at: Optional[int] = None
    """On rank 1."""
    save_at: Optional[int] = None
    kill_at: Optional[int] = None
    resume: bool = False
    compared_from: int = 1
    """Steps at a ruinous rate are chaotic, so float32 cannot follow float64 through them."""

    @property
    def data(self):
        return oracle.rows(self.steps, spike=self.spike_at, nan=self.nan_loss_at)

    def batches(self, replica=0, replicas=1):
        x, weight = (each.chunk(replicas, 1)[replica] for each in self.data)
        return list(zip(x, weight))

    @property
    def first_step(self):
        return self.save_at + 1 if self.resume else 1

    @property
    def optimizer_class(self):
        return getattr(torch.optim, self.optimizer)

    def new_optimizer(self, parameters):
        return self.with_faults(self.optimizer_class(parameters, self.rate))

    def with_faults(self, optimizer):
        """The faults count the steps that are taken, so no case has them with a skip."""
        steps = iter(range(self.first_step, self.steps + 1))

        def after_step(optimizer, *_):
            if not optimizer.param_groups[0]["lr"]:  # It only creates its state, for a checkpoint.
                return
            step = next(steps, 0)
            if step == self.nan_weights_at and is_rank_1():
                for parameter in optimizer.param_groups[0]["params"]:
                    parameter.data.fill_(float("nan"))
            if step == self.kill_at:
                with suppress(RuntimeError):  # Another rank may have passed it, and died.
                    dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

        optimizer.register_step_post_hook(after_step)
        return optimizer


def is_rank_1():
    """The reference has the faults of every rank."""
    return not dist.is_initialized() or dist.get_rank() == 1


def whole_weights(named_parameters):
    """By name, with any shards put together."""
    whole = {n: p.full_tensor() if hasattr(p, "full_tensor") else p for n, p in named_parameters}
    return {name: p.detach().to("cpu", torch.float64, copy=True) for name, p in whole.items()}
