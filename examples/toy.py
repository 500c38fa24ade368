"""The problem that the frameworks' examples share. At this rate it diverges unless clipped."""

import torch

LEARNING_RATE = 1.0


class Regression(torch.nn.Sequential):
    def __init__(self) -> None:
        torch.manual_seed(0)
        super().__init__(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict:
        return {"loss": (super().forward(inputs)[:, 0] - labels).square().mean()}


def dataset() -> list:
    inputs = torch.randn(3200, 8, generator=torch.Generator().manual_seed(0))
    return [{"inputs": row, "labels": row[0].abs() + row[1]} for row in inputs]


def batches() -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(dataset(), batch_size=32)
