"""The other side of processes.worker."""

import json
import os
import pkgutil
import sys

if __name__ == "__main__":
    # Whatever a framework prints must stay out of the answers.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for function, arguments in map(json.loads, sys.stdin):
            print(json.dumps(pkgutil.resolve_name(function)(**arguments)), file=answers, flush=True)
