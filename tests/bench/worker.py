"""The other side of processes.call."""

import json
import os
import pkgutil
import sys

if __name__ == "__main__":
    # Whatever a framework prints must stay out of the result.
    with os.fdopen(os.dup(1), "w") as result:
        os.dup2(2, 1)
        json.dump(pkgutil.resolve_name(sys.argv[1])(**json.loads(sys.argv[2])), result)
