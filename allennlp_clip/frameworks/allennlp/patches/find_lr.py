"""Makes `allennlp find-lr` clip. Its loop never calls `clip_gradient()`."""

from typing import Any, Callable

from allennlp_clip.frameworks.allennlp.trainer import ClippingGradientDescentTrainer
from allennlp_clip.patching import patched
from allennlp_clip.pipeline import Pipeline


def search_learning_rate(stock: Callable, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs AllenNLP's search with each step clipped, and nothing logged or lowered."""
    if not isinstance(trainer, ClippingGradientDescentTrainer) or trainer.gradient_clipper is None:
        return stock(trainer, *args, **kwargs)

    def batch_outputs(_: Callable, batch: Any, for_training: bool) -> Any:
        """The search runs in full precision, and must see a NaN loss to stop at it."""
        outputs = type(trainer).batch_outputs(trainer, batch, for_training)
        trainer.clipping_pipeline.observe(loss=outputs["loss"])
        return outputs

    def rescale_and_clip(rescale: Callable) -> Any:
        norm = rescale()
        trainer.clip_gradient()
        return norm

    logged = trainer.clipping_pipeline
    trainer.clipping_pipeline = Pipeline.without_callbacks(trainer.gradient_clipper)
    try:
        with patched(trainer, "batch_outputs", batch_outputs), patched(
            trainer, "rescale_gradients", rescale_and_clip
        ):
            return stock(trainer, *args, **kwargs)
    finally:
        trainer.clipping_pipeline.close()
        trainer.clipping_pipeline = logged
