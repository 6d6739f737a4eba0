"""Where the release's files and today's build are."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
RELEASE = HERE / "0.1.0"
ROOT = HERE.parents[1]
BUILD = ROOT / "build"


def run(*command, **variables):
    """Returns what the command printed, and fails the test with that if it failed."""
    words = [str(word) for word in command]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(words, capture_output=True, text=True, check=False, env=environment)
    assert done.returncode == 0, f"{' '.join(words)}\n{done.stdout}{done.stderr}"
    return done.stdout


def rapt(*words, **variables):
    return run(BUILD / "rapt", *words, **variables)
