"""Reads the examples in a batch of token ids as text, whether it is padded or packed."""

from typing import Any, Iterator, List, Mapping

from torch import Tensor

_PARTS = "prompt_ids", "completion_ids"  # Those of an episode in reinforcement learning.


def decode(tokenizer: Any, batch: Any) -> List[str]:
    """
    Returns the text of each example in a batch of token ids.

    An example with several texts, such as an anchor and a positive, has ` | ` between them.
    """
    if not (hasattr(tokenizer, "decode") and isinstance(batch, Mapping)):
        return []
    keys = [key for key in batch if key.endswith("input_ids") or key in _PARTS]
    keys = ["input_ids"] if "input_ids" in keys else keys
    columns = [
        [tokenizer.decode(row.tolist(), skip_special_tokens=True) for row in _rows(batch, key)]
        for key in keys
        if isinstance(batch[key], Tensor)
    ]
    return [" | ".join(texts) for texts in zip(*columns)]


def _rows(batch: Mapping[str, Any], key: str) -> Iterator[Tensor]:
    ids = batch[key]
    prefix = key[: -len("input_ids" if key.endswith("input_ids") else "ids")]
    masks = (batch.get(f"{prefix}{name}") for name in ("attention_mask", "mask"))
    mask = next(
        (candidate for candidate in masks if getattr(candidate, "shape", None) == ids.shape), None
    )
    positions: Any = batch.get(f"{prefix}position_ids")
    is_packed = getattr(positions, "shape", None) == ids.shape and ids.dim() == 2
    for i, row in enumerate(ids):
        kept = slice(None) if mask is None else mask[i].bool()
        row = row[kept].flatten()
        starts = (positions[i][kept] == 0).nonzero().flatten().tolist() if is_packed else []
        if not is_packed and len(ids) == 1 and "cu_seq_lens_q" in batch:
            starts = batch["cu_seq_lens_q"].tolist()
        yield from row.tensor_split([start for start in starts if 0 < start < len(row)])
