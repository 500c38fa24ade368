"""Unscales exactly once per step. Only this module touches `GradScaler`'s internals."""

import weakref
from types import SimpleNamespace
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from allennlp_clip.gradients.optim.optimizers import Optimizers, layers, owned
from allennlp_clip.gradients.optim.parameters import Parameters
from allennlp_clip.gradients.tensors.versions import GradientVersions
from allennlp_clip.gradients.tensors.views import Views

Record = Dict[str, Any]
"""What a scaler knows about one optimizer on this step. `update()` drops every record."""

_ORDER = (
    "The order on each step is: backward, the clipper, scaler.step(optimizer), scaler.update()."
)
_VISIT, _HELD = "allennlp_clip", "allennlp_clip_held"  # Our own keys in a record.
_STOCK_UNSCALE = torch.cuda.amp.GradScaler.unscale_

_previous_records: "weakref.WeakKeyDictionary[Any, Dict[int, Record]]" = weakref.WeakKeyDictionary()


def is_enabled(scaler: Any) -> bool:
    """Returns whether `scaler` is a `GradScaler` that is turned on."""
    if scaler is not None and not hasattr(scaler, "is_enabled"):
        raise TypeError(
            f"The gradient clipper got a {type(scaler).__name__} as scaler=, which takes a "
            "GradScaler or None."
        )
    return scaler is not None and scaler.is_enabled()


def has_scaled(scaler: Any) -> bool:
    """Returns whether `scaler` is on, and has ever scaled a loss."""
    return is_enabled(scaler) and scaler._scale is not None


def is_unscaled(scaler: Any, chain: Sequence[Any]) -> bool:
    """Returns whether someone else has had the scaler unscale this step's gradients."""
    if not has_scaled(scaler):
        return False
    records = [scaler._per_optimizer_states.get(id(layer)) for layer in chain]
    return any(
        record and _stage(record) == "UNSCALED" and _VISIT not in record for record in records
    )


def forget(scaler: Any) -> None:
    """Drops the last step's records, which refer to its parameters."""
    if scaler is not None:
        _previous_records.pop(scaler, None)


def scaler_of(optimizer: Any) -> Any:
    """
    Returns the scaler that a wrapper steps its optimizer with, as Accelerate's and Fabric's do.
    """
    for layer in layers(optimizer):
        precision = getattr(vars(layer).get("_strategy"), "precision", None)
        for candidate in (*vars(layer).values(), getattr(precision, "scaler", None)):
            if hasattr(candidate, "_per_optimizer_states"):
                return candidate
    return None


class _Visit(NamedTuple):
    """A clipper's call. Another one before `update()` may be a second rule's, or a new step's."""

    call: Tuple[int, int]
    versions: GradientVersions
    skipped: bool


class Scaling:
    """One step's dealings with a scaler, which may be absent or disabled."""

    def __init__(self, scaler: Any, optimizers: Optimizers, found: Parameters) -> None:
        if scaler is not None and not optimizers:
            raise ValueError(
                "The gradient clipper got scaler= without optimizer=. Pass both: a GradScaler "
                "unscales one optimizer's gradients."
            )
        self.active = is_enabled(scaler)
        self._scaler = scaler
        self._optimizers = optimizers.given
        self._found = found
        self._records = list(map(self._record, optimizers.chains)) if has_scaled(scaler) else []

    def check_order(self, caller: Any) -> None:
        """Raises if the clipper is called after `scaler.step()`, or twice without `update()`."""
        if not self._records:
            return
        self._check_previous_step()
        for record in self._records:
            if _stage(record) == "STEPPED":
                raise RuntimeError(f"The gradient clipper was called after scaler.step(). {_ORDER}")
            visit = record.get(_VISIT)
            if visit and (visit.call == self._call(caller) or visit.versions.has_new_gradients()):
                raise RuntimeError(
                    "The gradient clipper was called again without scaler.update(), so it cannot "
                    f"tell whether the gradients are scaled. {_ORDER} Call scaler.update() also "
                    "on a step that you leave out, and when accumulating, clip only the last batch."
                )

    def take_over_unscaling(self, views: Views) -> Optional[Tensor]:
        """
        Returns the scale, for the caller to divide by, so that it can unscale and clip in one
        write. Returns `None` where the scaler itself must unscale.
        """
        is_ordinary = (
            self._records
            and all(_stage(record) == "READY" for record in self._records)
            and getattr(self._scaler.unscale_, "__func__", None) is _STOCK_UNSCALE
            and not self._found.left_out
            and torch.float16 not in views.dtypes  # Which the scaler refuses, with its reason.
        )
        if not is_ordinary:
            return None
        for record in self._records:
            self._file(record, self._flag(False))
        return self._scaler._scale

    def unscale(self, views: Views) -> List[Tensor]:
        """Has the scaler unscale whatever it has not yet, and returns its overflow flags."""
        if self.active and not self._records and views.present:
            raise RuntimeError(
                "The gradient clipper got a scaler that has not scaled any loss. Call "
                "scaler.scale(loss).backward(), or leave scaler= out."
            )
        waiting = [record for record in self._records if _stage(record) == "READY"]
        if waiting:
            views.separate()
            if views.plain and len(self._records) == 1 and self._is_whole_optimizer():
                self._scaler.unscale_(self._optimizers[0])
            else:
                found = self._unscale_through_stand_in(views)
                for record in waiting:
                    self._file(record, {device: flag.clone() for device, flag in found.items()})
        for record in self._records:
            if not record["found_inf_per_device"]:  # Without gradients, scaler.step() would raise.
                record["found_inf_per_device"] = self._flag(False)
        return [
            flag for record in self._records for flag in record["found_inf_per_device"].values()
        ]

    def record_overflow(self) -> None:
        """Makes the scaler skip and back off, even if the overflow was on another rank."""
        for record in self._records:
            self._file(record, self._flag(True))

    def hold_scale(self) -> None:
        """Makes the scaler's next `update()` neither lower the scale nor count a clean step."""
        if not self._records:
            return
        if not any(_HELD in record for record in self._scaler._per_optimizer_states.values()):
            self._scaler._growth_tracker.sub_(1)  # `update()` adds it back.
        for record in self._records:
            self._file(record, self._flag(False))
            record[_HELD] = True

    @property
    def scale(self) -> Optional[Tensor]:
        """The scaler's present scale, on its device, or `None` if nothing has been scaled."""
        return self._scaler._scale if self._records else None

    def record_visit(self, caller: Any, skipped: bool) -> None:
        """Notes this call in the scaler's record, so that `check_order` can see a second one."""
        if self._records:
            visit = _Visit(self._call(caller), GradientVersions(self._found.tensors), skipped)
            for record in self._records:
                record[_VISIT] = visit

    def _call(self, caller: Any) -> Tuple[int, int]:
        return id(caller), id(self._found.tensors[0])

    def _record(self, chain: List[Any]) -> Record:
        """
        Returns one record for a wrapper and what it wraps, since either may reach `scaler.step`.
        """
        records = self._scaler._per_optimizer_states
        keys = list(map(id, chain))
        begun = [key for key in keys if key in records and _stage(records[key]) != "READY"]
        record = records[(begun or keys)[0]]
        records.update(dict.fromkeys(keys, record))
        return record

    def _check_previous_step(self) -> None:
        """Raises if the last step's gradients were unscaled twice, through a wrapper."""
        current = self._scaler._per_optimizer_states
        previous = _previous_records.get(self._scaler, current)
        _previous_records[self._scaler] = current
        if previous is current:
            return
        ours = [
            record
            for record in previous.values()
            if _VISIT in record and not record[_VISIT].skipped
        ]
        others = [record for record in previous.values() if _VISIT not in record]
        if "UNSCALED" in map(_stage, ours) and "STEPPED" in map(_stage, others):
            raise RuntimeError(
                "On the last step, scaler.step() got another optimizer than the gradient clipper "
                "did. If one wraps the other, the gradients were unscaled twice. Pass the clipper "
                "the optimizer that you pass to scaler.step()."
            )

    def _is_whole_optimizer(self) -> bool:
        return not (self._found.left_out or self._found.repeated)

    def _unscale_through_stand_in(self, views: Views) -> Dict[torch.device, Tensor]:
        """
        Unscales gradients that the scaler could not handle as they are.

        `unscale_` divides a repeated or shared gradient twice, rejects a complex one and
        all-reduces a DTensor. So it is shown a stand-in optimizer that holds plain views.
        """
        pairs = zip(self._optimizers, self._records)
        done = set(
            map(id, owned([optimizer for optimizer, record in pairs if _stage(record) != "READY"]))
        )
        others = Views(self._found.left_out)
        others.separate()
        holders = []
        for parameters, source in [(self._found.tensors, views), (self._found.left_out, others)]:
            for i in source.present:
                if id(parameters[i]) not in done:
                    holders.append(source.tensors[i].detach())
                    holders[-1].grad = source.tensors[i]
        stand_in = SimpleNamespace(param_groups=[{"params": holders}])
        records = self._scaler._per_optimizer_states
        try:
            self._scaler.unscale_(stand_in)
            return records[id(stand_in)]["found_inf_per_device"]
        finally:
            records.pop(id(stand_in), None)

    def _flag(self, overflow: bool) -> Dict[torch.device, Tensor]:
        scale = self._scaler._scale
        return {scale.device: torch.full_like(scale, float(overflow))}

    @staticmethod
    def _file(record: Record, found: Dict[torch.device, Tensor]) -> None:
        record.update(stage=type(record["stage"]).UNSCALED, found_inf_per_device=found)


def _stage(record: Record) -> str:
    return record["stage"].name  # fairscale has an enum of its own.
