"""Gradient clipping for AllenNLP and other trainers. The names exported here are public."""

from typing import Any as _Any

from allennlp_clip import checks
from allennlp_clip.callbacks.base import Callback
from allennlp_clip.callbacks.guard.guard import DivergenceError
from allennlp_clip.frameworks.backward import BackwardClipping
from allennlp_clip.frameworks.plain import attach
from allennlp_clip.gradients.for_rules import Gradients, ParameterGroup
from allennlp_clip.gradients.needs import Needs
from allennlp_clip.gradients.ranks.sharding import Replicas, Shards, Stages
from allennlp_clip.gradients.setup import Layout
from allennlp_clip.history import History
from allennlp_clip.pipeline import Pipeline
from allennlp_clip.registry import HAS_ALLENNLP as _HAS_ALLENNLP
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.reporting.report import Report, report
from allennlp_clip.results import ClipResult, Decision, PartResult, Rollback, StepRecord, Update
from allennlp_clip.rules.adagc import AdaGCClipper
from allennlp_clip.rules.agc import AGCClipper
from allennlp_clip.rules.auto import AdaptiveStepClipper
from allennlp_clip.rules.autoclip import AutoClipper
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.chain import ChainClipper
from allennlp_clip.rules.combinator import Combinator
from allennlp_clip.rules.groups import GroupsClipper
from allennlp_clip.rules.monitor import MonitorClipper
from allennlp_clip.rules.norm import NormClipper
from allennlp_clip.rules.running.skips import NonFiniteGradientError
from allennlp_clip.rules.schedule import ScheduleClipper
from allennlp_clip.rules.skip_spikes import SkipSpikesClipper
from allennlp_clip.rules.threshold import ThresholdClipper
from allennlp_clip.rules.value import ValueClipper
from allennlp_clip.rules.zclip import ZClipper
from allennlp_clip.storage.log.files import ReportError
from allennlp_clip.storage.migrations import accept_pickled_models as _accept_pickled_models
from allennlp_clip.version import __version__

__all__ = [
    "AGCClipper",
    "AdaGCClipper",
    "AdaptiveStepClipper",
    "AutoClipper",
    "BackwardClipping",
    "Callback",
    "ChainClipper",
    "ClipResult",
    "Combinator",
    "ConfigurationError",
    "Decision",
    "DivergenceError",
    "GradientClipper",
    "Gradients",
    "GroupsClipper",
    "History",
    "Layout",
    "MonitorClipper",
    "Needs",
    "NonFiniteGradientError",
    "NormClipper",
    "ParameterGroup",
    "PartResult",
    "Pipeline",
    "Replicas",
    "Report",
    "ReportError",
    "Rollback",
    "ScheduleClipper",
    "Shards",
    "SkipSpikesClipper",
    "Stages",
    "StepRecord",
    "ThresholdClipper",
    "Update",
    "ValueClipper",
    "ZClipper",
    "__version__",
    "attach",
    "checks",
    "report",
]

_accept_pickled_models()

if _HAS_ALLENNLP:
    from allennlp_clip.frameworks.allennlp.plugin import install as _install
    from allennlp_clip.frameworks.allennlp.trainer import ClippingGradientDescentTrainer

    __all__ += ["ClippingGradientDescentTrainer"]
    _install()
else:

    def __getattr__(name: str) -> _Any:
        if name == "ClippingGradientDescentTrainer":
            raise ImportError(
                f"{name} needs AllenNLP, which is not installed. Install allennlp_clip and not its "
                "core alone, and then run:\n\n    pip install --no-deps allennlp==2.10.1"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
