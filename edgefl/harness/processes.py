"""Child processes that never outlive their parent, and waiting on what they do."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from edgefl_models.errors import EdgeflError

STOP_TIMEOUT_S = 10.0

# The child tells a watcher its id through a pipe. The parent holds that pipe open, so it closes
# however the parent ends, and the watcher then kills the child's whole group.
_WATCH = 'read child || exit; read nothing; kill -s KILL -- "-$child"'
_ANNOUNCE = 'echo $$ >&0; exec "$@" </dev/null'


class Child:
    """A child process. It starts at once, in its own session, so Ctrl-C reaches only the parent.

    Its output is appended to `log`; with `stdout_pipe`, only its standard error is. `env`, if
    given, is its whole environment.
    """

    def __init__(
        self,
        arguments: list[str],
        *,
        log: Path,
        stdout_pipe: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._watcher = subprocess.Popen(
                ["/bin/sh", "-c", _WATCH],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", _ANNOUNCE, "sh", *arguments],
                stdin=self._watcher.stdin,
                stdout=subprocess.PIPE if stdout_pipe else output,
                stderr=output,
                env=env,
                start_new_session=True,
            )

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self.process.stdout:
            self.process.stdout.close()

    def stop(self, timeout_s: float = STOP_TIMEOUT_S) -> None:
        """Asks the child to end, and kills it if it has not after the timeout."""
        try:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout_s)
        finally:
            self.kill()

    def kill(self) -> None:
        """Kills the child, and every process that it started, without warning."""
        if self._watcher.returncode is not None:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self._watcher.kill()
        self._watcher.communicate()
        self.process.wait()

    def last_words(self, lines: int = 10) -> str:
        """The end of the log."""
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-lines:])


def wait_until(
    condition: Callable[[], object],
    children: Collection[Child],
    every_s: float = 0.01,
    timeout_s: float = 900.0,
) -> None:
    """Raises with the log of a child that fails, or with the first one's if time runs out."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        for child in children:
            if child.process.poll():
                raise EdgeflError(f"{child.log.stem} failed. Its log ends:\n{child.last_words()}")
            if time.monotonic() > deadline:
                stuck = f"{child.log.stem} is not ready after {timeout_s:g} s"
                raise EdgeflError(f"{stuck}. Its log ends:\n{child.last_words()}")
        time.sleep(every_s)
