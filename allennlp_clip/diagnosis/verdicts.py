"""The one function from a run's curves to its diagnosis. The guard and the report both call it."""

from allennlp_clip.diagnosis import failures, progress
from allennlp_clip.diagnosis.observations import Diagnosis, Observations

# The gravest come first. docs/reports.md has the same table in words.
_TABLE = (
    failures.not_finite,
    failures.cannot_move,
    failures.diverged,
    failures.never_made_up_for_it,
    failures.validation_collapsed,
    failures.dead,
    progress.unread,
    progress.not_learning,
    failures.setback,
    progress.bad_data_has_passed,
    progress.worse_on_validation,
    progress.some_losses_were_not_finite,
    progress.in_doubt,
    progress.stopped,
)


def diagnose(run: Observations) -> Diagnosis:
    """Returns the first verdict of the table whose facts hold."""
    return next(filter(None, (row(run) for row in _TABLE)), None) or progress.healthy(run)
