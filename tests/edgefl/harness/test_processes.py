import os
import signal
import sys

import pytest

from edgefl.harness.processes import Child, wait_until
from edgefl_models.errors import EdgeflError

SLEEPER = "import time; print('up', flush=True); time.sleep(600)"


def python(code, tmp_path):
    return Child([sys.executable, "-c", code], log=tmp_path / "log", stdout_pipe=True)


def test_child_is_asked_to_stop_and_its_errors_are_logged(tmp_path):
    polite = "import signal, sys; signal.signal(15, lambda *_: sys.exit('goodbye')); "
    with python(polite + SLEEPER, tmp_path) as child:
        assert child.process.stdout.readline() == b"up\n"
    assert (child.process.returncode, child.last_words()) == (1, "goodbye")


def test_child_that_ignores_the_request_is_killed(tmp_path):
    with python("import signal; signal.signal(15, signal.SIG_IGN); " + SLEEPER, tmp_path) as child:
        child.process.stdout.readline()
        child.stop(timeout_s=0.05)
        assert child.process.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("code", "timeout_s", "said"),
    [("exit('broken')", 60, "failed. Its log ends:\nbroken"), (SLEEPER, 0, "not ready after 0 s")],
    ids=["failure", "timeout"],
)
def test_waiting_in_vain_ends_with_the_cause(tmp_path, code, timeout_s, said):
    with python(code, tmp_path) as child, pytest.raises(EdgeflError, match=said):
        wait_until(lambda: False, [child], timeout_s=timeout_s)


def test_killing_a_child_kills_what_it_started(tmp_path):
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SLEEPER!r}])"
    with python(code, tmp_path) as child:
        child.process.stdout.readline()
        child.kill()
        # The pipe ends only when every process that holds it has.
        assert child.process.stdout.read() == b""


def test_child_dies_with_a_parent_that_is_killed(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    parent = f"""
import pathlib, sys, threading, time
from edgefl.harness.processes import Child
children = []
def start():
    children.append(Child([sys.executable, "-c", {SLEEPER!r}], log=pathlib.Path({str(fifo)!r})))
threading.Thread(target=start).start()
time.sleep(600)
"""
    with python(parent, tmp_path) as child, fifo.open() as output:
        assert output.readline() == "up\n"
        child.process.kill()
        assert output.read() == ""
