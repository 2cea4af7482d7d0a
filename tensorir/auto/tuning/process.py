"""A worker process, from both sides.

It is a fresh interpreter that imports only this package. `multiprocessing` would either run the
user's script again, or fork a process that has threads.
"""

from __future__ import annotations

import gc
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from tensorir.target import system

_MAIN = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from tensorir.auto.tuning.process import serve; serve(int(sys.argv[2]))"
)
# On a cluster nothing else would end the process of a client that was killed.
_IDLE_SECONDS = 3600


class Reply(NamedTuple):
    value: Any = None
    error: str = ""
    is_fatal: bool = False  # The process is gone, with all that it held.
    is_innocent: bool = False  # It was not the job that ended it.


class Process:
    """Starts when it is first asked, and again when asked after it has ended."""

    def __init__(self) -> None:
        self._child: tuple[subprocess.Popen[bytes], Connection, Any] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def ask(self, method: str, args: Sequence[object], timeout: float) -> Reply:
        with self._lock:
            if self._is_closed:
                return Reply(error="the search has ended", is_fatal=True, is_innocent=True)
            child, connection, _ = self._child = self._child or _start()
        if child.poll() is not None:
            return Reply(error=self._bury(), is_fatal=True, is_innocent=True)
        try:
            connection.send((method, args))
            if connection.poll(timeout):
                return Reply(*connection.recv())
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)  # Its own end says more than the signal that it would get from us.
            return Reply(error=self._bury(), is_fatal=True)
        self._bury()
        return Reply(error=f"it timed out after {timeout:g} s", is_fatal=True)

    def interrupt(self) -> None:
        """End it for good, from any thread. A call of `ask` that is waiting returns."""
        with self._lock:
            self._is_closed = True
            if self._child is not None:
                self._child[0].kill()

    def close(self) -> None:
        self.interrupt()
        self._bury()

    def _bury(self) -> str:
        """Make sure that the process is gone, and say how it went."""
        with self._lock:
            if self._child is None:
                return "the search has ended"
            (child, connection, output), self._child = self._child, None
        child.kill()
        code = child.wait()
        with connection, output:
            output.seek(max(output.seek(0, os.SEEK_END) - 600, 0))
            last_words = output.read().decode(errors="replace").strip()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return f"its process ended ({cause})\n{last_words}".strip()


def _start() -> tuple[subprocess.Popen[bytes], Connection, Any]:
    ours, theirs = Pipe()
    output = tempfile.TemporaryFile()  # noqa: SIM115  (It lasts as long as the process.)
    arguments = json.dumps([*map(str, sys.path)]), str(theirs.fileno())
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            # OpenBLAS's idle threads would spin, and candidates would crowd the user's cache.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "TENSORIR_CACHE": "off"},
            start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers.
        )
    return child, ours, output


def serve(descriptor: int) -> None:
    system.disable_core_dumps()
    connection = Connection(descriptor)
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """In a thread of its own, so that the parent's end is noticed even during a hang."""
        try:
            while True:
                messages.put(connection.recv_bytes())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    from tensorir.auto.tuning.bench import Bench, answer  # Only this side needs LLVM.

    # The IR has few cycles, and the usual pace of collection takes a tenth of the time.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    bench = Bench()
    with suppress(queue.Empty):
        while True:
            connection.send(answer(bench, *pickle.loads(messages.get(timeout=_IDLE_SECONDS))))
