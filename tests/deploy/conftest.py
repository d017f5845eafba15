import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def new_root():
    """Makes stand-ins for a container's root, with paths short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="fanfold-") as parent:

        def make():
            root = Path(tempfile.mkdtemp(dir=parent))
            (root / "run/fanfold").mkdir(parents=True)
            (root / "var/lib/fanfold").mkdir(parents=True)
            return root

        yield make
