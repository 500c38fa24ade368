"""Reads a saved console log, of any tool, from the names and numbers on each line."""

import math
import re
from functools import lru_cache
from typing import Dict, List, Optional, Tuple

from allennlp_clip.reporting.readers import lines, names
from allennlp_clip.reporting.readers.names import Names
from allennlp_clip.reporting.readers.rows import BAR, BAR_TOTAL
from allennlp_clip.reporting.run import Run

_COUNT = re.compile(r"(?<![\w./])(\d{1,12}) ?/ *(\d{1,12})(?![\w./])")
_RESTART = re.compile(r"\b(resum(e|ed|ing)\b(?!\W{0,4}(none|false|:|=))|restor(ed|ing)\b)", re.I)
_NAMES_THE_LOSS = re.compile(r"loss['\"]? ?[:=]", re.IGNORECASE)
_METRICS = {"loss", "metric"}
_BESIDE_A_METRIC = {"norm", "rate", "training score"}
_MEASURED = _METRICS | _BESIDE_A_METRIC


class _Passes:
    """
    Tells validation from training where their lines look alike. Under an epoch's heading, the
    first bar is of training, and one that then starts again with a smaller total is not.
    """

    def __init__(self) -> None:
        self._heading: Optional[float] = None
        """The epoch that the last heading named, while the lines are still of that epoch."""
        self._count = 0.0
        self._total = 0.0
        """The count and the total of the bar of training."""
        self._is_validating = False

    def is_validation(self, row: Dict[str, float], roles: Dict[str, str]) -> bool:
        """Takes each line's row in turn, and returns whether it is of a later pass."""
        if "epoch" in row and BAR not in row and "loss" not in roles.values():
            self._heading = row["epoch"]
            self._count = 0.0
            self._is_validating = False
        elif row.get("epoch", self._heading) != self._heading:
            self._heading = None
        if self._heading is None or BAR not in row or "loss" not in roles.values():
            return False
        has_started_again = self._is_validating or row[BAR] < self._count
        self._is_validating = has_started_again and row[BAR_TOTAL] < self._total
        if not self._is_validating:
            self._count, self._total = row[BAR], row[BAR_TOTAL]
        return self._is_validating


def read(text: str, run: Run, wanted: Names) -> None:
    """Adds a console's lines to a run's rows. Only numbers that could matter are kept."""
    rows = run.rows
    has_begun = False
    loss_name = None
    rows.is_console = True
    shown: Dict[str, Tuple[float, object]] = {}
    epoch = None
    passes = _Passes()
    for line, pairs, error in lines.read(text):
        if error is not None:
            rows.endings[rows.count] = error
            rows.restarts.append(rows.count)
        if "train_runtime" in line:  # Hugging Face's means over the whole run.
            run.framework, rows.endings[rows.count] = "huggingface", ""
            continue
        if ("esum" in line or "estor" in line) and _RESTART.search(line):
            rows.restarts.append(rows.count)
        row, roles, unused = _row(line, pairs, wanted)
        if passes.is_validation(row, roles):
            row, roles, unused = _row(line, [(f"val {name}", x) for name, x in pairs], wanted)
        has_a_metric = not _METRICS.isdisjoint(roles.values())
        if not (has_begun or has_a_metric):  # What comes before the first result is a setting.
            rate = names.first_match(row, ["learning_rate", "lr"])
            run.settings.update({"learning_rate": row[rate]} if rate else {})
            row = {name: row[name] for name in row if roles.get(name) not in _BESIDE_A_METRIC}
        elif not has_begun:
            has_begun = True
            rows.names_left_out.clear()
        for name in unused:
            rows.leave_out(name)
        losses = [name for name, role in roles.items() if role == "loss"]
        loss_name = loss_name or next(iter(losses), None)
        if losses and "{'loss': " in line:
            run.framework = "huggingface"
        if loss_name and not losses and "step" in roles.values() and _has_a_nan(pairs):
            row[loss_name] = math.inf  # Megatron leaves out a loss that is NaN.
        elif not has_a_metric and _lacks_its_loss(line, pairs):
            rows.unparsed.append(rows.count)
        epoch = row.get("epoch", epoch)
        if has_a_metric:
            _drop_repeats(row, roles, epoch, shown)
        if row:
            rows.add(row)


def _row(
    line: str, pairs: lines.Pairs, wanted: Names
) -> Tuple[Dict[str, float], Dict[str, str], List[str]]:
    """Returns a line's numbers that could matter, the part that each plays, and the other names."""
    unused = []
    row: Dict[str, float] = {}
    roles: Dict[str, str] = {}
    for name, value in pairs:
        kept, role = _role(name, wanted)
        if role is None:
            unused.append(name)
        elif kept not in row:
            row[kept], roles[kept] = value, role
    if "best" in line.lower() and "loss" not in roles.values():  # It tells of an earlier step.
        row = {name: row[name] for name in row if roles[name] not in ("step", "epoch")}
    is_validation = bool(pairs) and names.is_validation(pairs[0][0])
    if "/" in line and not is_validation and ("loss" in roles.values() or "%|" in line):
        for count in _COUNT.finditer(line):
            if "epoch" not in line[: count.start()][-8:].lower():
                row[BAR] = float(count[1])
                row[BAR_TOTAL] = float(count[2])
    return row, roles, unused


def _drop_repeats(
    row: Dict[str, float],
    roles: Dict[str, str],
    epoch: Optional[float],
    shown: Dict[str, Tuple[float, object]],
) -> None:
    """Drops a value that is only shown again, by another rank or on a bar that is redrawn."""
    count = [row[name] for name in row if roles.get(name, "step") == "step"]
    has_a_bar = BAR in row
    for name in [name for name in row if roles.get(name) in _MEASURED]:
        # A bar keeps showing the last validation all through the next epoch.
        is_on_a_bar = has_a_bar and names.is_validation(name)
        now = row[name], (epoch, None if is_on_a_bar else count)
        if count and shown.get(name) == now:
            del row[name]
        shown[name] = now


@lru_cache(maxsize=4096)
def _role(name: str, wanted: Names) -> Tuple[str, Optional[str]]:
    """Returns the name to keep a number under, and the part that it plays, if any."""
    short = names.short_name(name)
    if short == names.short_name(wanted.step) if wanted.step else names.matches(name, names.STEP):
        return short, "step"
    for role, patterns in (("epoch", names.EPOCH), ("norm", names.NORM), ("rate", names.RATE)):
        if names.matches(name, patterns):  # They are of training, wherever on the line they stand.
            return short, role
    is_a_loss = names.matches(name, (*names.LOSS, *names.LOSS_OF_A_PART))
    if is_a_loss and not names.is_validation(name):
        return name, "loss"
    is_named = short in map(names.short_name, filter(None, wanted))
    is_usual = is_a_loss or names.matches(name, (*names.REWARD, *names.PERPLEXITY))
    is_a_score = names.is_validation(name) and names.matches(
        name, (*names.SCORES, *names.VALIDATION_LOSS)
    )
    if is_named or is_usual or is_a_score:
        return name, "metric"
    return name, "training score" if names.matches(name, names.OVERALL_SCORES) else None


def _lacks_its_loss(line: str, pairs: lines.Pairs) -> bool:
    names_it = "oss" in line and _NAMES_THE_LOSS.search(line)
    return bool(names_it) and not any("loss" in name for name, _ in pairs)


def _has_a_nan(pairs: lines.Pairs) -> bool:
    return any(
        (value != value and "norm" in name) or (value > 0 and "nan" in name)
        for name, value in pairs
    )
