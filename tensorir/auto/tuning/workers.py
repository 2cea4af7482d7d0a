"""The workers of a search, and the loop that keeps them busy."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from tensorir.auto.database import Platform
from tensorir.auto.tuning.cluster import Cluster, Remote
from tensorir.auto.tuning.process import Process, Reply
from tensorir.auto.tuning.shipping import Shipment
from tensorir.errors import TensorIRError
from tensorir.target.system import usable_cores

_MOST_LOCAL_WORKERS = 8  # More would measure too many candidates between two lessons.
_SETUP_SECONDS = 120
_VACANCY_SECONDS = 30  # for a cluster to bring a worker back


class Job(NamedTuple):
    """A call of a method of `Bench`. `done` gets the reply, in the thread that runs the pool."""

    method: str
    args: Sequence[object]
    timeout: float
    done: Callable[[Reply], None]


@dataclass(eq=False)
class Worker:
    process: Process | Remote
    host: str
    briefed: list[object] = field(default_factory=list)  # the part of the briefing that it has had
    built: set[str] = field(default_factory=set)  # the programs of which it holds kernels


class WorkerPool:
    def __init__(self, shipment: Shipment, cluster: Cluster | None) -> None:
        self._cluster = cluster
        self._members: dict[str, Worker] = {}
        # The calls that bring a fresh process to where the others are.
        self._briefing: list[tuple[str, Sequence[object]]] = [("start", [shipment])]
        self._threads = ThreadPoolExecutor(1024, "tensorir-tune")  # They are made as needed.
        self._platform: Platform | None = None
        if cluster is None:
            count = min(usable_cores(), _MOST_LOCAL_WORKERS)  # TENSORIR_NUM_THREADS is for kernels.
            self._members = {str(n): Worker(Process(), "") for n in range(count)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self.workers:
            worker.process.interrupt()
        self._threads.shutdown()
        for worker in self.workers:
            worker.process.close()

    @property
    def workers(self) -> list[Worker]:
        return list(self._members.values())

    def platform(self) -> Platform:
        """Where the workers measure. The first call starts them, all at once."""
        while self._platform is None:
            self.muster()
            for future in [self._threads.submit(self._brief, w) for w in self.workers]:
                future.result()
        return self._platform

    def muster(self) -> None:
        """Drop the cluster's workers that have gone, and take on those that have come."""
        deadline = time.monotonic() + _VACANCY_SECONDS
        while self._cluster is not None:
            addresses = self._cluster.addresses()
            self._members = {a: worker for a, worker in self._members.items() if a in addresses}
            for address in addresses:
                if address not in self._members and (joined := self._cluster.join(address)):
                    self._members[address] = Worker(*joined)
            if self._members:
                return
            if time.monotonic() > deadline:
                raise TensorIRError(f"the Dask cluster has had no worker for {_VACANCY_SECONDS} s")
            time.sleep(0.2)

    def open(self, *args: object) -> None:
        """Turn to another function."""
        self._briefing[1:] = [("open", args)]
        for worker in self.workers:
            worker.built.clear()

    def expect(self, *args: object) -> None:
        self._briefing[2:] = [("expect", args)]

    def run(self, next_job: Callable[[Worker], Job | None], *, alone: bool = False) -> None:
        """Offer each idle worker to `next_job`, until all are idle and it has nothing for them.

        With `alone`, a host does one thing at a time. A worker that is lost sits out the rest.
        """
        running: dict[Future[Reply], tuple[Worker, Job]] = {}
        present = self.workers
        while True:
            for worker in present:
                busy = [other for other, _ in running.values()]
                if worker in busy or (alone and any(other.host == worker.host for other in busy)):
                    continue
                if job := next_job(worker):
                    running[self._threads.submit(self._do, worker, job)] = worker, job
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                (worker, job), reply = running.pop(future), future.result()
                if reply.is_fatal:
                    worker.briefed.clear()
                    worker.built.clear()
                if reply.is_innocent:
                    present.remove(worker)
                job.done(reply)

    def _do(self, worker: Worker, job: Job) -> Reply:
        return self._brief(worker) or worker.process.ask(job.method, job.args, job.timeout)

    def _brief(self, worker: Worker) -> Reply | None:
        """Catch a worker up; the reply that says so, if it is lost on the way."""
        for position, call in enumerate(list(self._briefing)):
            if position < len(worker.briefed) and worker.briefed[position] is call:
                continue
            reply = worker.process.ask(*call, _SETUP_SECONDS)
            if reply.is_innocent:
                worker.briefed.clear()
                return reply
            if reply.error:
                raise TensorIRError(f"a worker could not get ready: {reply.error}")
            if isinstance(reply.value, Platform):
                self._require_alike(reply.value)
            worker.briefed[position:] = [call]
        return None

    def _require_alike(self, platform: Platform) -> None:
        self._platform = first = self._platform or platform
        if platform != first:
            kinds = " and ".join(f"{p.cpu} with {p.threads} threads" for p in (first, platform))
            raise TensorIRError(
                f"the workers differ in their CPUs, so their times would not compare: {kinds}",
                hint="Use a cluster of one kind of machine.",
            )
