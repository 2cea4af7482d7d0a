"""Worker processes on a Dask cluster.

Each Dask worker only supervises a `Process`. Dask itself cannot stop a kernel that hangs, or tell
which task crashed a worker, and it would run such a task again.
"""

from __future__ import annotations

import pickle
import socket
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from time import monotonic
from typing import Any

from tensorir.auto.tuning import extras
from tensorir.auto.tuning.worker_process import Process, Reply
from tensorir.errors import TensorIRError

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 120  # extra time for a Dask worker that is busy with other tasks

_processes: dict[str, Process] = {}  # on a Dask worker, by the token of their `Remote`


class Cluster:
    def __init__(self, client: Any) -> None:
        if not isinstance(client, extras.load("distributed").Client):
            raise TensorIRError(f"client must be a Dask Client, but is a {type(client).__name__}")
        if client.asynchronous or client.status != "running":
            raise TensorIRError("the Dask client must be running, and not asynchronous")
        self._client = client

    def addresses(self) -> list[str]:
        if self._client.status == "closed":
            raise TensorIRError("the Dask client was closed during the search")
        try:
            return sorted(self._client.nthreads())
        except OSError as error:
            raise TensorIRError(f"the Dask scheduler cannot be reached: {error}") from None

    def join(self, address: str) -> tuple[Remote, str] | None:
        """A process on a Dask worker, and its host name; None if the worker has just left."""
        remote = Remote(self._client, address)
        reply = remote.call(_GRACE_SECONDS, socket.gethostname)
        return None if reply.error else (remote, reply.value)


class Remote:
    """A `Process` on one Dask worker."""

    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address
        self._tokens = [uuid.uuid4().hex]
        self._is_closed = threading.Event()

    def ask(self, method: str, args: Sequence[object], timeout: float) -> Reply:
        # Dask looks inside lists and tuples for tasks, and rebuilds them.
        job = pickle.dumps((method, args, timeout))
        reply = self.call(timeout + _GRACE_SECONDS, _relay, self._tokens[-1], job)
        if reply.error:  # The old process may still be running this job, so use a new one.
            self._tokens.append(uuid.uuid4().hex)
        return reply if reply.error else Reply(*pickle.loads(reply.value))

    def call(self, limit: float, function: Any, *args: object) -> Reply:
        distributed = extras.load("distributed")
        future = self._client.submit(function, *args, workers=[self._address], pure=False)
        deadline = monotonic() + limit
        try:
            # A task that is pinned to a lost worker would wait for ever, so poll.
            while not self._is_closed.is_set() and monotonic() < deadline:
                with suppress(TimeoutError):
                    return Reply(future.result(_POLL_SECONDS))
                if self._address not in self._client.nthreads():
                    break
        except (distributed.KilledWorker, CancelledError, OSError):
            pass
        except (ImportError, RuntimeError) as error:  # The scheduler's import errors are either.
            raise TensorIRError(
                f"the Dask worker at {self._address} could not be used: {error}",
                hint="The scheduler and the workers need the same tensorir as the client.",
            ) from error
        future.cancel()
        cause = f"the Dask worker at {self._address} was lost"
        return Reply(error=cause, is_fatal=True, is_lost=True)

    def interrupt(self) -> None:
        self._is_closed.set()

    def close(self) -> None:
        self.interrupt()
        with suppress(OSError):
            if self._client.status == "running" and self._address in self._client.nthreads():
                self._client.run(_close, self._tokens, workers=[self._address], on_error="ignore")


def _relay(token: str, job: bytes) -> bytes:
    return pickle.dumps(tuple(_processes.setdefault(token, Process()).ask(*pickle.loads(job))))


def _close(tokens: Sequence[str]) -> None:
    for token in tokens:
        if process := _processes.pop(token, None):
            process.close()
