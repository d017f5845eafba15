import subprocess
import uuid

import pytest

from harness.server import PATIENCE, environment


@pytest.fixture
def fanfold_command(bin_dir, server, tmp_path):
    """Runs `fanfold` in tmp_path, in a namespace of the test's own, and checks its exit status."""
    settings = {"FANFOLD_TARGET": server.tcp, "FANFOLD_NAMESPACE": uuid.uuid4().hex}

    def run(*words, status=0, prefix=(), **options):
        done = subprocess.run(
            [*prefix, bin_dir / "fanfold", *map(str, words)],
            cwd=tmp_path,
            env=environment(**settings),
            capture_output=True,
            timeout=PATIENCE,
            **({"text": True} | options),
        )
        assert done.returncode == status, done.stderr
        return done

    return run
