import math

import pytest

from allennlp_clip.gradients.tensors.compat import TORCH
from benchmarks import gpu_check
from benchmarks.gpt import SMALL, STOCK, WAYS


@pytest.mark.slow
@pytest.mark.skipif(TORCH < (2, 4), reason="fused AdamW needs a newer torch on the CPU")
def test_the_table_at_a_small_size(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(gpu_check, "_STEPS", 2)
    rows = gpu_check.benchmark(SMALL._replace(layers=1, length=32, steps=40), "cpu")
    assert list(rows[f"Time against {STOCK}"]) == WAYS
    low, high = (rows[f"Held-out loss at {n} times the rate"] for n in (1, 100))
    assert max(map(float, low.values())) < math.log(256) - 1
    assert float(high["auto"]) < float(high[STOCK])
