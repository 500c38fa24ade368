"""Writes a run's files: the step log, the examples that spiked, and how the run ended."""

import json
import logging
import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Dict, Optional, Sequence, Tuple

from allennlp_clip.history import History
from allennlp_clip.results import SPIKE, ClipResult, StepRecord
from allennlp_clip.storage.log import examples, files, identity, lines
from allennlp_clip.storage.log.examples import ExampleLog
from allennlp_clip.storage.log.folders import LogLock
from allennlp_clip.storage.log.reader import LoggedSteps, LogReader
from allennlp_clip.storage.log.redaction import redact, redact_text
from allennlp_clip.storage.log.step_log import StepLog
from allennlp_clip.storage.schema import LogState

logger = logging.getLogger(__name__)

_RECENT = 128


class Recorder:
    """Writes a run's files on the first rank, and tells every rank which steps are spikes."""

    def __init__(self, parts_every: Optional[int], saved: Optional[LogState] = None) -> None:
        self._parts_every = parts_every
        self._log_lock = LogLock()
        self._has_ended = False
        self._log: Optional[StepLog] = None
        self._examples: Optional[ExampleLog] = None
        self._block: Optional[Dict[str, Any]] = None
        self.start_again(saved or LogState())

    def start_again(self, saved: LogState) -> None:
        """Closes the files, and goes on from what `save` returned."""
        self._close_files()
        self._log_lock.renew()
        self._saved = saved
        self._marks: identity.Marks = dict(saved.marks)
        self._recent: History = saved.recent or History(_RECENT)
        self._lister = lines.PartLister(self._parts_every, saved.overspent)

    def __reduce__(self) -> Any:
        """Makes a copy carry the log on in a folder of its own."""
        return Recorder, (self._parts_every, self.save()), {"_log_lock": LogLock.for_a_copy()}

    @property
    def is_open(self) -> bool:
        """Whether the log is open, and its folder is still this run's."""
        return self._log is not None and not self._log_lock.is_lost

    def reserve(self, folder: Path) -> None:
        """Keeps other processes out of a folder before the first step."""
        self._log_lock.reserve(folder)

    def take_folder(self, wanted: Path, rank: int) -> Path:
        """Returns where the files go, which is a subfolder if another run has the `wanted` one."""
        if self._log_lock.is_lost:  # The log that is there is no longer this run's.
            self._close_files()
            self._log_lock = LogLock.for_a_copy()
            self._saved = LogState()
            self._marks = {}
        return self._log_lock.take(wanted, self._earlier_folder(wanted), rank)

    def open(self, folder: Path, after: int, block: Dict[str, Any]) -> None:
        """Carries on the files of a run that has done `after` steps."""
        log = folder.absolute() / files.LOG_NAME
        earlier = self._earlier_folder(folder)
        elsewhere = identity.steps_elsewhere(log, earlier / files.LOG_NAME, self._marks)
        self._log = StepLog(log, after, elsewhere, self._saved.backlog)
        with suppress(OSError):
            if not (folder / files.EXAMPLES_NAME).exists():
                (folder / files.RELEASED_EXAMPLES_NAME).rename(folder / files.EXAMPLES_NAME)
        kept: Any = None
        with suppress(OSError):
            if elsewhere is not None:  # Any that are here are then another run's too.
                source = files.find_examples(earlier) if earlier != folder.absolute() else None
                kept = partial(examples.copied, source, block) if source else None
                kept = kept or (list if files.find_examples(folder) else None)
        self._examples = ExampleLog(folder / files.EXAMPLES_NAME, after, kept)
        self._block = json.loads(json.dumps(block, default=repr, skipkeys=True), parse_constant=str)
        self._has_ended = False
        self._log.flush()
        self._examples.flush()
        for name in (files.ERROR_NAME, files.SUMMARY_NAME):
            with suppress(OSError):
                (folder / name).unlink()

    def compare_with_usual(self, result: ClipResult) -> Tuple[float, bool]:
        """Returns how many times the usual norm a step's is, and whether to log it as a spike."""
        if not (math.isfinite(result.norm) and math.isfinite(result.loss or 0)):
            return math.inf, True
        ratio = result.norm / self._recent.percentile(50) if self._recent else 1.0
        if result.norm > 0:
            self._recent.add(result.norm)
        if result.nonfinite_batches:
            return math.inf, True
        return ratio, result.skipped or ratio > SPIKE

    def write(self, record: StepRecord) -> None:
        """Writes a step's line."""
        parts = self._lister.entries(record.step, record.result.parts, record.is_spike)
        self._mark(record.step, lines.finite(record.result.norm))
        if self._log is None:
            return
        line = lines.line(record)
        line.update(parts)
        if self._block is not None:
            line["clipper"], self._block = self._block, None
        self._log.write(line)
        self._log_lock.note_write()

    def write_examples(self, spike: Dict[str, Any], found: Sequence[Tuple[int, Any]]) -> None:
        """
        Writes a spike. `found` pairs each rank with its examples, each as its text and its id.
        """
        if self._examples is None:
            return
        everything = [pair for _, own in found for pair in own]
        if any(text is not None for text, _ in everything):
            self._examples.add(spike, *zip(*everything))
            return
        for rank, own in found:
            self._examples.add({**spike, "rank": rank}, [], [key for _, key in own])

    def logged_steps(self, folder: Path) -> Optional[LoggedSteps]:
        """Returns the log so far, from `folder` or from where it was before a resume."""
        for candidate in (folder, self._earlier_folder(folder)):
            log = candidate / files.LOG_NAME
            with suppress(files.ReportError):
                if identity.steps_elsewhere(log, log, self._marks) is None:
                    return LogReader(str(candidate)).read()
        return None

    def write_ending(
        self, folder: Path, error: Optional[BaseException], summary: Dict[str, Any]
    ) -> None:
        """Leaves beside the log how the run ended, for `clip-report`."""
        is_news = error is not None or not self._has_ended
        if not is_news or self._log_lock.is_lost or not self._log_lock.reserve(folder):
            return
        self._has_ended = True
        with suppress(OSError):
            if error is not None:
                reason = f"{type(error).__name__}: {error}".rstrip(": ") + "\n"
                (folder / files.ERROR_NAME).write_text(redact_text(reason), "utf-8", "replace")
            else:
                (folder / files.SUMMARY_NAME).write_text(_as_json(summary), "utf-8")

    def close(self) -> None:
        """Closes the files. A later `open` carries them on."""
        self.start_again(self.save())
        self._log_lock.release()

    def _close_files(self) -> None:
        if self._log is not None and self._examples is not None:
            self._log.flush()
            if self._log.backlog:
                logger.warning(
                    "%s lacks its last steps, which could not be written.", self._log.path
                )
            self._log.close()
            self._examples.close()
        self._log = self._examples = None

    def save(self) -> LogState:
        """Returns what a checkpoint needs to carry the log on."""
        folder, backlog = self._saved.folder, self._saved.backlog
        if self._log is not None:
            self._log.flush()
            folder = str(self._log.path.parent.absolute())
            backlog = self._log.backlog
        return LogState(
            self._recent, self._lister.overspent, folder, list(backlog), dict(self._marks)
        )

    def _mark(self, step: int, norm: Optional[float]) -> None:
        """Remembers the norms of the last step and of each power of two, to know the log by."""
        last = max(self._marks, default=0)
        if last & (last - 1):
            del self._marks[last]
        self._marks[step] = norm

    def _earlier_folder(self, folder: Path) -> Path:
        return Path(self._saved.folder or folder.absolute())


def _as_json(summary: Dict[str, Any]) -> str:
    """Returns the summary as JSON without secrets. The settings in it may hold anything."""
    try:
        return json.dumps(redact(json.loads(json.dumps(summary, default=str, skipkeys=True))))
    except Exception as error:
        logger.warning("The report will lack this run's settings, which are not JSON (%r).", error)
        return json.dumps({**summary, "settings": {}}, default=str)
