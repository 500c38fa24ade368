"""
Starts `clip-report` without importing torch or AllenNLP, which would take many seconds.

The report needs neither, but `allennlp_clip/__init__.py` imports both. So the package is entered
here without running that file.
"""

import sys
from importlib.util import find_spec, module_from_spec


def main() -> None:
    """Runs `clip-report` on the command line's arguments."""
    package = find_spec("allennlp_clip")
    assert package is not None
    sys.modules.setdefault(package.name, module_from_spec(package))

    from allennlp_clip.reporting import command

    command.main()
