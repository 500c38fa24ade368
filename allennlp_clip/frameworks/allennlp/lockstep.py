"""Keeps the ranks in step where they accumulate gradients over unequal numbers of batches."""

import logging
from typing import Any, Iterator

import torch
import torch.distributed as dist

logger = logging.getLogger(__name__)


class LockstepLoader:
    """
    Ends every rank's epoch on the same batch. Otherwise a rank with a short last group would wait
    in the clipper's all-reduce, while the others wait to start a further batch.
    """

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader = loader
        self._device = device

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            if self._any_rank_is_done(False):
                logger.warning(
                    "Worker %d leaves batches unused, because another worker has no more.",
                    dist.get_rank(),
                )
                return
            yield batch
        self._any_rank_is_done(True)

    def _any_rank_is_done(self, done: bool) -> bool:
        count = torch.tensor(int(done), device=self._device)
        dist.all_reduce(count)
        return bool(count)
