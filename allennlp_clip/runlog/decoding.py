"""
Opens a step log that was saved again in another encoding, or gzipped.

A release reads such logs, so this stays. Other files are decoded by one library call.
"""

import codecs
import gzip
import io
import json
from pathlib import Path
from typing import IO, Any

_GZIP = b"\x1f\x8b"


def open_text(path: Path) -> IO[str]:
    with open(path, "rb") as file:
        opener: Any = gzip.open if file.read(2) == _GZIP else open
    with opener(path, "rb") as file:
        start = file.read(4)
    is_wide = start[:2] in (codecs.BOM_LE, codecs.BOM_BE) or (start.strip(b"\0") and b"\0" in start)
    encoding = json.detect_encoding(start) if is_wide else "utf-8-sig"
    return io.TextIOWrapper(opener(path, "rb"), encoding, "replace")
