"""Where each of DeepSpeed's optimizers keeps its gradients, and how to make it skip a step."""

from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Dict, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from allennlp_clip.frameworks.shared import refuse, require_hooks
from allennlp_clip.gradients.optim.parameters import NamedParameters, collect
from allennlp_clip.gradients.ranks.sharding import Replicas, Shards
from allennlp_clip.patching import do_nothing, patched
from allennlp_clip.storage.snapshots.copies import AttributeCopy


class _Fragment(Tensor):
    """This rank's piece of a parameter. Its `grad` need not have the weights' dtype."""

    grad: Any = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class Unwrapped:
    """
    ZeRO 0 in float32, where the engine steps the user's own optimizer. The clipper takes this
    class, and each of its subclasses, as an optimizer over `parameters`.
    """

    hooks: Tuple[str, ...] = ()

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.basic = engine.basic_optimizer
        self.scaler = getattr(engine, "torch_autocast_z0_gradscaler", None)
        require_hooks("DeepSpeed", self._wrapper, *self.hooks)
        groups = self._groups()
        found = collect(engine.module)
        name_of = dict(zip(map(id, found.tensors), found.names))
        self.trained = [p for _, group in groups for p in group]
        """The model's own parameters that the engine steps."""
        stand_in = {id(p): self._stand_in(p) for p in self.trained}
        self._stand_ins = list(stand_in.values())
        self._members = [(index, [stand_in[id(p)] for p in group]) for index, group in groups]
        # A frozen parameter is there for its name alone.
        self.parameters = NamedParameters(
            (name_of[id(p)], stand_in[id(p)] if id(p) in stand_in else torch.empty(0))
            for p in found.tensors
        )
        outside = (stand_in[id(p)] for p in self.trained if id(p) not in name_of)
        self.parameters.extend(
            (f"optimizer_only.{i}", fragment) for i, fragment in enumerate(outside)
        )
        self.processes: Any = Replicas(engine.data_parallel_group)

    @property
    def param_groups(self) -> List[Dict[str, Any]]:
        """The user's groups, with this rank's stand-ins for their parameters."""
        return [{**self.basic.param_groups[i], "params": members} for i, members in self._members]

    @property
    def can_be_restored(self) -> bool:
        """Whether a snapshot is whole. Partial offload has a second optimizer that it misses."""
        return getattr(self._engine.optimizer, "backup_optimizer", None) is None

    def loss_scale(self) -> float:
        """Returns the factor that the gradients carry, and that the engine will take out."""
        return 1.0

    def weights(self) -> List[Tensor]:
        """
        Returns the weights of the forward pass. Under ZeRO 3, those are the pieces that it gathers.
        """
        return [getattr(p, "ds_tensor", p) for p in self.trained]

    def weights_written(self) -> None:
        """Makes ZeRO 3 gather again the small parameters that it keeps gathered."""
        parameter: Any
        for parameter in self.trained:
            if hasattr(parameter, "ds_tensor") and parameter.numel():
                parameter.partition(has_been_updated=False)

    @property
    def loss_scaler(self) -> Any:
        """DeepSpeed's own loss scaler, under fp16."""
        found = (
            getattr(self._wrapper, name, None) for name in ("loss_scaler", "loss_scale_config")
        )
        return next(filter(None, found), SimpleNamespace(cur_scale=1))

    def loss_scale_copy(self) -> AttributeCopy:
        """Copies the loss scale, for a snapshot."""
        return AttributeCopy(self.loss_scaler, "cur_scale")

    def fetch_gradients(self) -> None:
        """Points each stand-in's `grad` at this rank's piece of the gradient."""

    def release_gradients(self) -> None:
        """Drops those references, so that DeepSpeed can free the memory."""

    def skip(self, during_step: ExitStack, is_overflow: bool) -> None:
        """Makes the engine skip the step that it is about to take. Here the clipper already has."""

    @property
    def _wrapper(self) -> Any:
        return self._engine.optimizer

    def _groups(self) -> List[Tuple[int, Sequence[Tensor]]]:
        """Returns the model's parameters, with the index of their group in the user's optimizer."""
        return list(enumerate(group["params"] for group in self.basic.param_groups))

    def _stand_in(self, parameter: Tensor) -> Tensor:
        return parameter

    def _leave_scale(self, during_step: ExitStack, is_overflow: bool) -> None:
        if not is_overflow:
            during_step.enter_context(patched(self._wrapper, "_update_scale", do_nothing))


class Half(Unwrapped):
    """ZeRO 0 in half precision, where `.grad` is what will be applied."""

    hooks = ("fp16_groups", "_skip_invalid_grad_norm", "_update_scale", "loss_scale_config")

    def loss_scale(self) -> float:
        return float(self._wrapper.loss_scale_config.cur_scale)

    def skip(self, during_step: ExitStack, is_overflow: bool) -> None:
        self._leave_scale(during_step, is_overflow)
        skip = self._wrapper._skip_invalid_grad_norm
        during_step.enter_context(patched(self._wrapper, "step", lambda *_: skip()))

    def _groups(self) -> List[Tuple[int, Sequence[Tensor]]]:
        return list(enumerate(self._wrapper.fp16_groups))


class Zero2(Unwrapped):
    """ZeRO 1 and 2, where a rank has a stretch of some parameters, and nothing of the others."""

    hooks: Tuple[str, ...] = (
        "bit16_groups",
        "has_overflow",
        "check_grad_overflow",
        "_update_scale",
    )

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        stage = f"DeepSpeed's ZeRO {int(engine.zero_optimization_stage())}"
        self.processes = Shards(engine.data_parallel_group, stage, mixes_parameters=False)

    def loss_scale(self) -> float:
        return float(self._wrapper.loss_scale)

    def fetch_gradients(self) -> None:
        getattr(self._wrapper, "_wait_for_offload_copies", lambda: None)()
        for parameter, fragment in zip(self.trained, self._stand_ins):
            fragment.grad = self._gradient(parameter)

    def release_gradients(self) -> None:
        for fragment in self._stand_ins:
            fragment.grad = None

    def skip(self, during_step: ExitStack, is_overflow: bool) -> None:
        self._leave_scale(during_step, is_overflow)
        during_step.callback(
            setattr, self._wrapper, "check_grad_overflow", self._wrapper.check_grad_overflow
        )
        self._wrapper.check_grad_overflow = True
        during_step.enter_context(patched(self._wrapper, "has_overflow", lambda *_, **__: True))

    def _groups(self) -> List[Tuple[int, Sequence[Tensor]]]:
        return list(enumerate(self._wrapper.bit16_groups))

    def _stand_in(self, parameter: Any) -> Tensor:
        require_hooks("DeepSpeed", parameter, "_hp_mapping")
        if parameter._hp_mapping is None:
            return _as_fragment(parameter.new_empty(0))
        require_hooks("DeepSpeed", parameter, "_index_in_param_group")
        require_hooks("DeepSpeed", parameter._hp_mapping, "get_lp_grad_fragment", "hp_fragment")
        return _as_fragment(parameter._hp_mapping.hp_fragment)

    def _gradient(self, parameter: Any) -> Optional[Tensor]:
        mapping = parameter._hp_mapping
        return mapping and mapping.get_lp_grad_fragment(parameter._index_in_param_group)


class BFloat16(Zero2):
    """ZeRO 1 with float32 accumulation, where a rank keeps whole gradients but applies a part."""

    hooks = ("bf16_groups", "clear_hp_grads", "clear_lp_grads")

    def loss_scale(self) -> float:
        return 1.0

    def skip(self, during_step: ExitStack, is_overflow: bool) -> None:
        def skip(*_: Any) -> None:
            self._wrapper.overflow = True
            self._wrapper.clear_hp_grads()
            self._wrapper.clear_lp_grads()

        during_step.enter_context(patched(self._wrapper, "step", skip))

    def _groups(self) -> List[Tuple[int, Sequence[Tensor]]]:
        return list(enumerate(self._wrapper.bf16_groups))

    def _gradient(self, parameter: Any) -> Optional[Tensor]:
        whole = super()._gradient(parameter)
        if whole is None:
            return None
        own = parameter._hp_mapping.lp_fragment_address
        return whole.view(-1).narrow(0, own.start, own.numel)


class Zero3(Zero2):
    """ZeRO 3, where every rank has an equal piece of each parameter, padded at the end."""

    hooks = (
        "fp16_groups",
        "sub_group_to_group_id",
        "_get_fp32_grad_state_partition",
        "_overflow_check_and_loss_scale_update",
        "_update_scale",
        "_fill_missing_grad_partitions",
        "reduce_and_partition_stream",
    )

    def fetch_gradients(self) -> None:
        self._wrapper._fill_missing_grad_partitions()  # An unused parameter's piece is stale.
        accelerator = import_module("deepspeed.accelerator").get_accelerator()
        if not accelerator.resolves_data_dependency():
            self._wrapper.reduce_and_partition_stream.synchronize()
        # DeepSpeed would wait for that stream again for each parameter.
        with patched(accelerator, "resolves_data_dependency", lambda _: True):
            super().fetch_gradients()

    def skip(self, during_step: ExitStack, is_overflow: bool) -> None:
        def check(stock: Any, *args: Any, **kwargs: Any) -> bool:
            stock(*args, **kwargs)
            self._wrapper.overflow = True
            return True

        self._leave_scale(during_step, is_overflow)
        during_step.enter_context(
            patched(self._wrapper, "_overflow_check_and_loss_scale_update", check)
        )

    def _groups(self) -> List[Tuple[int, Sequence[Tensor]]]:
        index_of = self._wrapper.sub_group_to_group_id
        return [(index_of[i], group) for i, group in enumerate(self._wrapper.fp16_groups)]

    def _stand_in(self, parameter: Any) -> Tensor:
        require_hooks("DeepSpeed", self._wrapper, "_get_fp32_opt_state_partition")
        weights, _ = self._wrapper._get_fp32_opt_state_partition(parameter, False)
        return _as_fragment(self._unpadded(parameter, weights))

    def _gradient(self, parameter: Any) -> Optional[Tensor]:
        gradient, _ = self._wrapper._get_fp32_grad_state_partition(parameter, False)
        return self._unpadded(parameter, gradient)

    def _unpadded(self, parameter: Any, piece: Tensor) -> Tensor:
        rank = torch.distributed.get_rank(self._engine.data_parallel_group)
        return piece[: max(0, parameter.ds_numel - rank * len(piece))]


_BY_NAME = {
    "FP16_Optimizer": Half,
    "FP16_UnfusedOptimizer": Half,
    "BF16_Optimizer": BFloat16,
    "DeepSpeedZeroOptimizer": Zero2,
    "DeepSpeedZeroOptimizer_Stage3": Zero3,
}


def optimizer_for(engine: Any) -> Unwrapped:
    """Returns the adapter for the engine's kind of optimizer, or refuses one that is not known."""
    name = type(engine.optimizer).__name__
    if engine.basic_optimizer is None or (
        engine.optimizer is not engine.basic_optimizer and name not in _BY_NAME
    ):
        refuse("DeepSpeed", f"optimizer {name}", "it is not known where it keeps the gradients")
    return _BY_NAME.get(name, Unwrapped)(engine)


def _as_fragment(weights: Tensor) -> Tensor:
    return weights.detach().as_subclass(_Fragment)
