"""Ranks the examples in the batches that spiked."""

import math
import statistics
from typing import Any, Dict, Iterable, List, Set

from allennlp_clip.runlog.examples import severity

_STRONG = 5  # Times the usual norm.


def suspects(records: Iterable[Dict[str, Any]], most: int = 50) -> List[Dict[str, Any]]:
    """
    Likeliest first. The example that accounts for most of the spikes leads, and those spikes then
    count for nothing else. So its batch-mates fall behind the other examples that recur.
    """
    severities: Dict[int, float] = {}
    steps_of: Dict[str, Set[int]] = {}
    for record in records:
        severities[int(record["step"])] = severity(record)
        for text in record["examples"]:
            steps_of.setdefault(str(text), set()).add(int(record["step"]))

    def evidence(steps: Set[int]) -> float:
        return sum(severities[step] for step in steps)

    # One spike cannot tell a batch's examples apart, so recurring comes before anything else.
    ranked = sorted(steps_of, key=lambda text: (len(steps_of[text]) < 2, -evidence(steps_of[text])))
    candidates, unexplained = ranked[: 40 * most], set(severities)
    leaders: List[str] = []
    while len(leaders) < most:
        recurring = [text for text in candidates if len(steps_of[text] & unexplained) > 1]
        if not recurring:
            break
        leaders.append(max(recurring, key=lambda text: evidence(steps_of[text] & unexplained)))
        unexplained -= steps_of[leaders[-1]]
    rest = [text for text in ranked if text not in leaders]
    rest.sort(key=lambda text: -evidence(steps_of[text] & unexplained))

    def stands_out(text: str) -> bool:
        """Short or odd examples cause mild spikes in any healthy run."""
        usual = statistics.median_low(severities[step] for step in steps_of[text])
        return text in leaders and usual >= math.log(_STRONG)

    return [
        {"text": text, "steps": sorted(steps_of[text]), "stands_out": stands_out(text)}
        for text in (leaders + rest)[:most]
    ]
