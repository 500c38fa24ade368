"""Keeps `allennlp_clip.trainer.ClippingGradientDescentTrainer` working as a trainer's `type`."""

from allennlp_clip.training.trainer import ClippingGradientDescentTrainer

__all__ = ["ClippingGradientDescentTrainer"]
