"""Gradient clipping for AllenNLP. Only the names exported here are public."""

from importlib.util import find_spec as _find_spec

if _find_spec("allennlp") is None:
    # Not a ModuleNotFoundError, which plugin loaders log and then ignore.
    raise ImportError(
        "allennlp_clip needs AllenNLP, which is not installed. Run:\n\n"
        "    pip install --no-deps allennlp==2.10.1"
    )

from allennlp_clip import compat as _compat
from allennlp_clip.clippers.agc import AGCClipper
from allennlp_clip.clippers.autoclip import AutoClipper
from allennlp_clip.clippers.base import GradientClipper
from allennlp_clip.clippers.chain import ChainClipper
from allennlp_clip.clippers.groups import GroupsClipper
from allennlp_clip.clippers.monitor import MonitorClipper
from allennlp_clip.clippers.nonfinite import NonFiniteGradientError
from allennlp_clip.clippers.norm import NormClipper
from allennlp_clip.clippers.threshold import ThresholdClipper
from allennlp_clip.clippers.value import ValueClipper
from allennlp_clip.clippers.zclip import ZClipper
from allennlp_clip.gradients.selection import Gradients
from allennlp_clip.reporting import command as _command  # noqa: F401  (registers clip-report)
from allennlp_clip.results import ClipResult, Decision, PartResult
from allennlp_clip.trainer import ClippingGradientDescentTrainer
from allennlp_clip.training import guards as _guards

__all__ = [
    "AGCClipper",
    "AutoClipper",
    "ChainClipper",
    "ClipResult",
    "ClippingGradientDescentTrainer",
    "Decision",
    "GradientClipper",
    "Gradients",
    "GroupsClipper",
    "MonitorClipper",
    "NonFiniteGradientError",
    "NormClipper",
    "PartResult",
    "ThresholdClipper",
    "ValueClipper",
    "ZClipper",
]

_compat.install()
_guards.install()
