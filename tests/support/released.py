"""Usher as an earlier commit had it, taken from git history."""

import shlex
import subprocess
import sys
from pathlib import Path

RELEASED = "469ae6d"
_ROOT = Path(__file__).parents[2]


def extract(folder, commit=RELEASED):
    """Writes the commit's files into the folder, and returns its `usher`, which uses today's libraries."""
    archive = subprocess.run(["git", "-C", _ROOT, "archive", commit], capture_output=True, check=False)
    assert archive.returncode == 0, f"git cannot read {commit}: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    program = Path(folder, "usher")
    source, python = shlex.quote(str(folder)), shlex.quote(sys.executable)
    # -P keeps the current directory, which may hold today's code, off the path.
    program.write_text(f'#!/bin/sh\nPYTHONPATH={source} exec {python} -P -m webhook "$@"\n')
    program.chmod(0o755)
    return program
