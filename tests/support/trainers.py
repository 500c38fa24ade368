"""A trainer whose gradients are known: each batch is the gradient of its own loss."""

import torch
from allennlp.data import DataLoader, Vocabulary
from allennlp.models import Model

from allennlp_clip import ClippingGradientDescentTrainer
from tests.support.tensors import build


class Linear(Model):
    def __init__(self):
        super().__init__(Vocabulary())
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def forward(self, gradient):
        # The value is 0, so that a non-finite gradient does not make a NaN loss.
        return {"loss": _WithGradient.apply(self.weight, gradient)}


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, gradient):
        context.gradient = gradient
        return weight.new_zeros(())

    @staticmethod
    def backward(context, upstream):
        return upstream * context.gradient, None


class Batches(DataLoader):
    def __init__(self, gradients):
        self.gradients, self.device = gradients, "cpu"

    def __iter__(self):
        for gradient in self.gradients:
            yield {"gradient": torch.tensor(gradient, dtype=torch.float32, device=self.device)}

    def __len__(self):
        return len(self.gradients)

    def set_target_device(self, device):
        self.device = device


def trainer(gradients, block, folder=None, scaler=None, cls=ClippingGradientDescentTrainer, **more):
    """With SGD at a rate of 1, the weights end as minus the sum of the clipped gradients."""
    settings = {"num_epochs": 1, "cuda_device": -1, "enable_default_callbacks": False, **more}
    model = Linear() if settings["cuda_device"] < 0 else Linear().cuda()
    if block is not None:
        settings["gradient_clipper"] = build(block)
    if "wrap" in settings:
        settings["ddp_wrapped_model"] = settings.pop("wrap")(model)
    made = cls(
        model,
        torch.optim.SGD(model.parameters(), lr=1),
        Batches(gradients),
        serialization_dir=folder and str(folder),
        run_confidence_checks=False,
        **settings,
    )
    if scaler is not None:
        made._scaler = scaler
    return made


def total(made):
    made.train()
    return (-made.model.weight).tolist()
