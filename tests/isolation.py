"""Runs code in a child interpreter, where a native crash is a failed test and not a lost run."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PRELUDE = """
import gc, os, sys, threading, time
import numpy as np
import graphs, ortkit, routes
engine = ortkit.Engine()
def refused(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except ortkit.OrtkitError as error:
        return str(error)
    raise AssertionError("not refused")
"""


def start(code, prelude=PRELUDE):
    tests = str(Path(__file__).parent)
    path = os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", prelude + textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(child):
    try:
        return child.communicate(timeout=120)
    finally:
        child.kill()


def run_isolated(code, prelude=PRELUDE):
    """The child's output. It must reach its last line and exit cleanly, with no traceback."""
    child = start(textwrap.dedent(code) + "\nprint('reached the end')", prelude)
    out, err = finish(child)
    assert child.returncode == 0, err
    assert "Traceback" not in err, err
    assert "reached the end" in out
    return out
