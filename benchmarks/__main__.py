import platform
import sys
from pathlib import Path

import torch

from benchmarks import calls, commands, resources, whole_run
from study import corpus

if __name__ == "__main__":
    data = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    try:
        if data is not None:  # Fails now, and not after the other benchmarks.
            corpus.load(data)
    except corpus.CorpusError as error:
        sys.exit(str(error))
    threads = torch.get_num_threads()
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {threads} CPU threads")
    calls.main()
    resources.main()
    commands.main()
    whole_run.main(data)
