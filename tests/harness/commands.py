"""Commands that are expected to succeed."""

import subprocess

from harness.server import environment


def output(*command, env=None, **options):
    """What the command prints. `env` is added to the environment."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=environment(**(env or {})), capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
