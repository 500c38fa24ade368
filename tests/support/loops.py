"""Runs a pipeline over gradients that are given."""

import torch

from allennlp_clip import Pipeline


def train(gradients, block, folder, after=0, closes=True, pipeline=None):
    """With SGD at a rate of 1. A gradient may be a dict, with one for each name."""
    pipeline = pipeline or Pipeline(block, folder)
    pipeline.join_run(after)
    rows = [each if isinstance(each, dict) else {"weight": each} for each in gradients]
    pairs = [(name, torch.nn.Parameter(torch.zeros(len(row)))) for name, row in rows[0].items()]
    optimizer = torch.optim.SGD([p for _, p in pairs], 1)
    for row in rows:
        for name, parameter in pairs:
            parameter.grad = torch.tensor(row[name], dtype=torch.float32)
        pipeline.clip(pairs, optimizer, loss=1.0)
    if closes:
        pipeline.close()
    return pipeline
