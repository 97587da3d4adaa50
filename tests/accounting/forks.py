"""Children forked from the test's own process, which costs far less than importing anew."""

import multiprocessing
import os
import signal

import pytest

KILLED = -9
needs_fork = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def start(work, *arguments):
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments, daemon=True)
    child.start()
    return child


def finish(child):
    child.join(60)
    return child.exitcode


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
