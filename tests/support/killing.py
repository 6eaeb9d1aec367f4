"""Runs one command many times, and kills it at random moments: python -m support.killing KILLS ARGUMENT...

The libraries are imported once and each attempt is a fork, so that the kills fall in the work and not in the imports.
`whole` is never killed. Each `killed-N` is killed until it finishes, or until it has been killed four times.
"""

import itertools
import os
import random
import signal
import sys
import time
from contextlib import suppress

import transformers

import phasetrace
from phasetrace.cli import main


def attempt(arguments, out, seconds=None):
    """Whether it was killed."""
    if not (child := os.fork()):
        os.setsid()
        status = 99
        try:
            main([*arguments, "--out", out])
        except SystemExit as ended:
            status = ended.code
        finally:
            os._exit(status)
    if seconds is not None:
        time.sleep(seconds)
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError):
                kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), status
    return status != 0


if __name__ == "__main__":
    left, arguments, moments = int(sys.argv[1]), sys.argv[2:], random.Random(0)
    for name in ("trace", "train", "Accuracy", "Geometry", "build_index"):
        getattr(phasetrace, name)
    assert transformers.GPTNeoXForCausalLM and transformers.AutoTokenizer
    attempt(arguments, "warm-up")
    started = time.monotonic()
    attempt(arguments, "whole")
    seconds = time.monotonic() - started
    names = (f"killed-{number}" for number in itertools.count())
    while left:
        out = next(names)
        for _ in range(min(left, 4)):
            if not attempt(arguments, out, moments.uniform(0, seconds)):
                break
            left -= 1
        attempt(arguments, out)
