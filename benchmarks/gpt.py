"""A GPT-2 that learns the source of Python's own library, byte by byte, with fused AdamW."""

import sysconfig
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, Dict, Iterator, NamedTuple

import torch

import allennlp_clip

LIMIT = 1.0
BLOCKS: Dict[str, Dict[str, Any]] = {
    "norm": {"type": "norm", "max_norm": LIMIT},
    "auto": {"type": "auto"},
    "auto, rollback": {"type": "auto", "on_divergence": "rollback"},
}
STOCK = "clip_grad_norm_"
WAYS = ["no clipping", STOCK, *BLOCKS]


class Size(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    rows: int
    length: int
    rate: float
    steps: int
    """Of a whole training run."""


GPT_2 = Size(12, 768, 50257, rows=4, length=1024, rate=6e-4, steps=600)
SMALL = Size(2, 64, 256, rows=4, length=64, rate=3e-3, steps=150)


class Training:
    """Every one begins with the same weights, and meets the same batches."""

    def __init__(self, size: Size, device: str, rate: float) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=size.vocabulary,
            n_positions=size.length,
            n_embd=size.width,
            n_layer=size.layers,
            n_head=size.width // 64,
            use_cache=False,
            **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
            **dict.fromkeys(["bos_token_id", "eos_token_id"], 0),
        )
        self.model = GPT2LMHeadModel(config).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate, (0.9, 0.95), fused=True)
        windows = _text().to(device).unfold(0, size.length + 1, size.length)
        batches = windows[torch.randperm(len(windows)).to(device)].split(size.rows)
        self._held_out, self._batches, self._steps = batches[:8], batches[8:], 0

    @contextmanager
    def clipped_by(self, way: str) -> Iterator[Callable[[], None]]:
        """Gives the function that takes one step."""
        with TemporaryDirectory() as folder:
            block = BLOCKS.get(way)
            run = block and allennlp_clip.attach(block, self.model, self.optimizer, log_dir=folder)

            def step() -> None:
                self._steps += 1
                loss = self._loss(self._batches[self._steps % len(self._batches)])
                loss.backward()
                if run:
                    run.observe(loss)
                elif way == STOCK:
                    torch.nn.utils.clip_grad_norm_(self.model.parameters(), LIMIT)
                self.optimizer.step()
                self.optimizer.zero_grad()

            try:
                yield step
            finally:
                if run:
                    run.close()

    @torch.no_grad()
    def held_out_loss(self) -> float:
        return float(torch.stack(list(map(self._loss, self._held_out))).mean())

    def _loss(self, batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16):
            logits = self.model(batch[:, :-1].long()).logits.flatten(0, 1)
            return torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten().long())


@lru_cache(maxsize=None)
def _text() -> torch.Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
