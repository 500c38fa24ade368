"""Afterwards: clip-report runs/lightning/lightning_logs/version_0"""

import lightning
import torch
import toy

from allennlp_clip.frameworks.lightning import GradientClipping


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = toy.Regression()

    def training_step(self, batch: dict) -> torch.Tensor:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), toy.LEARNING_RATE)


callbacks = [GradientClipping({"type": "auto"})]
trainer = lightning.Trainer(
    devices=1, max_epochs=1, default_root_dir="runs/lightning", callbacks=callbacks
)
trainer.fit(Module(), toy.batches())
