"""Every engine that the suite runs. The table in docs/frameworks.md must list the same."""

from importlib.util import find_spec
from typing import Callable, NamedTuple

from tests.conformance.engines import in_deepspeed, in_huggingface, in_lightning, in_torch


class Engine(NamedTuple):
    train: Callable
    module: str
    """One that it cannot run without."""
    ranks: int = 2
    reference: Callable = in_torch.one_process
    """Trains the same in one process, in float64."""
    can_resume: bool = True
    """The Trainer itself cannot, for a model that was split as it was loaded."""
    can_be_ruined: bool = True
    """Our toy DPO reaches a loss of 0 at any rate, and GRPO's loss is always 0."""

    @property
    def name(self):
        return self.train.__name__

    @property
    def is_installed(self):
        try:
            return find_spec(self.module) is not None
        except ModuleNotFoundError:  # Its parent is missing too.
            return False


_FSDP2, _STAGES = "torch.distributed.fsdp._fully_shard", "torch.distributed.pipelining"
_TRANSFORMERS_5 = "transformers.distributed"

ENGINES = [
    Engine(in_torch.ddp, _FSDP2),
    Engine(in_torch.fsdp2, _FSDP2),
    Engine(in_torch.fsdp2_with_tensor_parallelism, _FSDP2, 4),
    Engine(in_torch.stages, _STAGES),
    Engine(in_torch.stages_with_ddp, _STAGES, 4),
    Engine(in_torch.stages_with_fsdp2, _STAGES, 4),
    Engine(in_lightning.lightning_fsdp, "lightning"),
    Engine(in_lightning.lightning_zero_2, "deepspeed"),
    Engine(in_lightning.lightning_zero_3, "deepspeed"),
    Engine(in_deepspeed.zero_3, "deepspeed"),
    Engine(in_huggingface.trainer_fsdp2, _TRANSFORMERS_5, 2, in_huggingface.trainer),
    Engine(
        in_huggingface.trainer_tensor_parallelism,
        _TRANSFORMERS_5,
        reference=in_huggingface.trainer,
        can_resume=False,
    ),
    Engine(
        in_huggingface.trainer_expert_parallelism,
        _TRANSFORMERS_5,
        reference=in_huggingface.trainer_with_experts,
        can_resume=False,
    ),
    Engine(in_huggingface.trl_sft, "trl", 2, in_huggingface.trl_sft),
    Engine(in_huggingface.trl_dpo, "trl", 2, in_huggingface.trl_dpo, can_be_ruined=False),
    Engine(in_huggingface.trl_grpo, "trl", 2, in_huggingface.trl_grpo, can_be_ruined=False),
]
