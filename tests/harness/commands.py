"""Commands that are expected to succeed."""

import subprocess
import sys
import textwrap

from harness.server import PATIENCE, environment


def output(*command, env=None, **options):
    """What the command prints. `env` is added to the environment."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=environment(**(env or {})), capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(script, *args):
    """Starts a script that has os, sys, np and fanfold, in an interpreter of its own."""
    source = "import os, sys, numpy as np, fanfold\n" + textwrap.dedent(script)
    return subprocess.Popen(
        [sys.executable, "-c", source, *args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment(),
    )


def output_of(process):
    stdout, stderr = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, stderr
    return stdout.strip()
