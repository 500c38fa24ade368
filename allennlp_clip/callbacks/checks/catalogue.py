"""Lists every check. To add one, write its class, and name it here and in docs/checks.md."""

from typing import List, Type

from allennlp_clip.callbacks.checks.base import Check
from allennlp_clip.callbacks.checks.clearing import BatchesDiscarded, GradientsNotCleared
from allennlp_clip.callbacks.checks.clipped_upstream import ClippedUpstream
from allennlp_clip.callbacks.checks.eval_mode import LeftInEvalMode
from allennlp_clip.callbacks.checks.no_gradient import NoGradient
from allennlp_clip.callbacks.checks.not_in_optimizer import NotInOptimizer
from allennlp_clip.callbacks.checks.precision import (
    EpsilonUnderflows,
    LossScaleCollapsed,
    UpdatesRoundedAway,
)
from allennlp_clip.callbacks.checks.ranks_differ import RanksDiffer
from allennlp_clip.callbacks.checks.rates import RateNotTaken, RateVanished
from allennlp_clip.callbacks.checks.steps_unseen import StepsUnseen

CHECKS: List[Type[Check]] = [
    ClippedUpstream,
    NotInOptimizer,
    NoGradient,
    GradientsNotCleared,
    BatchesDiscarded,
    UpdatesRoundedAway,
    EpsilonUnderflows,
    RanksDiffer,
    RateVanished,
    LossScaleCollapsed,
    RateNotTaken,
    LeftInEvalMode,
]

CODES = [*(check.code for check in CHECKS), StepsUnseen.code]
