"""torch_xla on its CPU backend. `make test-xla` installs it."""

import os
from importlib.util import find_spec

import pytest
import torch

from allennlp_clip import attach
from tests.support import oracle
from tests.support.logs import steps
from tests.support.oracle import BLOCKS, LR, Net

pytestmark = pytest.mark.skipif(not find_spec("torch_xla"), reason="needs torch_xla")


@pytest.mark.parametrize("rule", ["norm", "value", "autoclip", "layers"])
def test_matches_float64_and_stops_compiling(tmp_path, rule):
    os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")  # So it looks for no cloud host.
    import torch_xla
    from torch_xla.debug import metrics

    data, compiles = oracle.rows(steps=30, spike=20), []
    model = Net().to(torch_xla.device())
    optimizer = torch.optim.SGD(model.parameters(), LR)
    clipping = attach(BLOCKS[rule], model, optimizer, log_dir=tmp_path)
    for x, weight in zip(*data):
        optimizer.zero_grad()
        loss = model(x.to(torch_xla.device()), weight.to(torch_xla.device()))
        clipping.observe(loss)
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        compiles.append(metrics.metric_data("CompileTime")[0])
    oracle.assert_matches(rule, data, [p.cpu() for p in model.parameters()], steps(tmp_path))
    assert compiles[-1] == compiles[5]
