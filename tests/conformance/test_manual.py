"""The table in docs/frameworks.md lists exactly what this suite runs."""

import re

from tests.conformance.adapters import ADAPTERS, PRETEND
from tests.conformance.engines.catalogue import ENGINES
from tests.support.logs import ROOT


def test_the_table_lists_every_adapter_and_engine():
    page = (ROOT / "docs" / "frameworks.md").read_text(encoding="utf-8")
    _, _, *rows = (
        line for line in page.partition("## What is tested")[2].splitlines() if "|" in line
    )
    listed = [name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[3])]
    adapters = {adapter.name for adapter in ADAPTERS} | {train.__name__ for train in PRETEND}
    assert sorted(listed) == sorted([*adapters, *(engine.name for engine in ENGINES)])
