"""The report as a Python object, which shows itself in a notebook."""

import base64
import html
import io
from typing import Any, Dict, List, Optional, Sequence

from allennlp_clip import checks
from allennlp_clip.reporting import plot, sweep
from allennlp_clip.reporting.advice import Recommendation
from allennlp_clip.reporting.readers.names import Names
from allennlp_clip.reporting.run import Run
from allennlp_clip.reporting.search import find_sources
from allennlp_clip.reporting.summary import has_failed, summarise_all
from allennlp_clip.reporting.text import as_text


class Report:
    """
    The report on one run or on several.

    Each key of `clip-report --json` is an attribute, such as `outcome` and `findings`. Where there
    are several runs, they are those of the last one that failed, or else of the first. Of the jobs
    in one file, only the last counts for this.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self.runs: List[Dict[str, Any]] = summarise_all(runs)
        """What `--json` has for each run."""
        latest = [summary for summary, run in zip(self.runs, runs) if run.is_the_last_job]
        failed = list(filter(has_failed, latest))
        self._main = failed[-1] if failed else latest[0]
        self.sweep = sweep.advise(self.runs)
        """Which rate to take, where the runs have several."""
        self.recommendation = Recommendation(**self._main["recommendation"])

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_main"][name]
        except KeyError:
            raise AttributeError(f"A report has no {name!r}.") from None

    def __repr__(self) -> str:
        return as_text(self.runs)

    def figure(self) -> Any:
        """Returns a matplotlib figure."""
        return plot.draw(self._runs)

    def _repr_png_(self) -> bytes:
        self.figure().savefig(file := io.BytesIO(), format="png", dpi=100)
        return file.getvalue()

    def _repr_html_(self) -> str:
        picture = base64.b64encode(self._repr_png_()).decode()
        return f'<pre>{html.escape(repr(self))}</pre><img src="data:image/png;base64,{picture}">'


def report(
    *paths: Any,
    metric: Optional[str] = None,
    step: Optional[str] = None,
    loss: Optional[str] = None,
    norm: Optional[str] = None,
    rate: Optional[str] = None,
) -> Report:
    """
    Reports on one run or on several.

    What `clip-report` says. Each of `paths` is a path, a list of those, or rows: a list of dicts
    or a DataFrame. The keywords name metrics. It raises `ReportError` for a run that is unreadable.
    """
    metric = None if metric is None else checks.signed_name("metric", metric)
    sources = find_sources(paths, Names(metric, step, loss, norm, rate))
    if not sources:
        raise TypeError("report() needs the path of a run, or its rows.")
    return Report([run for source in sources for run in source.read()])
