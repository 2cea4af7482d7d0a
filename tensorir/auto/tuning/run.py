"""The search for one function, in rounds.

In the first half of a round all workers schedule and build. In the second, each host times one
kernel at a time and does nothing else.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

from tensorir.auto.database import Database, Decision, Record, Winner
from tensorir.auto.tuning import final
from tensorir.auto.tuning.bench import Candidate
from tensorir.auto.tuning.cost_model import CostModel
from tensorir.auto.tuning.genes import Request
from tensorir.auto.tuning.process import Reply
from tensorir.auto.tuning.search import Search
from tensorir.auto.tuning.workers import Job, Worker, WorkerPool
from tensorir.errors import TensorIRError

_BATCH = 8
_SPARE_EFFORT = 0.1  # of a round may go on candidates that are scheduled only to be ranked
_BARREN = 48  # runs of the space in a row that give nothing new, after which it counts as empty
_REFERENCE_PATIENCE = 30  # The unscheduled program gets this many time-outs.
_LOSSES = 3  # of workers that a candidate may be present at, before it takes the blame


class Unmeasurable(Exception):
    """The unscheduled program does not run on made-up arguments."""


@dataclass(frozen=True)
class Settings:
    trials: int
    timeout: float
    report: Callable[[Record, float | None], None]  # gets each trial, and its predicted time


class Run:
    def __init__(
        self, pool: WorkerPool, database: Database, task: int, search: Search, settings: Settings
    ) -> None:
        self._workers, self._database, self._task = pool, database, task
        self._search, self._settings = search, settings
        self.records: list[Record] = []  # the trials
        self._aliases: list[Record] = []  # other decisions that led to a program already seen
        self._scripts: dict[str, str] = {}  # of every program seen; "" for those of an earlier run
        self._requests = [Request()]
        self._pool: list[Record] = []  # scheduled, and not yet chosen
        self._built: dict[Worker, list[Record]] = {}
        self._predicted: dict[str, float] = {}
        self._losses = Counter[object]()
        self._busy = Counter[str]()  # jobs that are running, by method
        self._spent = Counter[str]()  # jobs by method, and their milliseconds
        self._first: Record | None = None  # what the analytical model chose
        self._barren = 0
        self._has_reference = False
        for record in database.records(task):
            if not record.program or record.program not in self._scripts:
                self._scripts[record.program] = ""
                self.records.append(record)
            if record.program:
                search.observe(record)

    @property
    def is_exhausted(self) -> bool:
        is_dry = self._barren >= _BARREN or self._search.is_exhausted
        return is_dry and not self._requests and not self._pool

    def winners(self) -> Iterator[tuple[Record, Winner]]:
        """That of an earlier run, if it made all the trials; and if asked again, a new one."""
        winner = self._database.winner(self._task)
        if winner is not None and winner.among >= max(self._settings.trials, len(self.records)):
            yield from ((record, winner) for record in self.records if record.id == winner.trial)
        yield self._complete()

    def _complete(self) -> tuple[Record, Winner]:
        """Make the trials that are still due, and hold the final."""
        while self._first is None or not self._has_reference or self._room():
            if self._has_reference and self._first is not None and self.is_exhausted:
                break
            self._workers.muster()
            self._prepare()
            self._workers.run(self._next_timing, alone=True)
            # What is left was held by a process that has ended.
            self._pool += [record for records in self._built.values() for record in records]
            self._built.clear()
        return self._final()

    def _room(self) -> int:
        """The model's choice is measured even if an earlier run has used up the trials."""
        is_owed = any(self._is_first(record) for record in self._pool)
        return max(self._settings.trials - len(self.records), is_owed)

    def _under_way(self) -> int:
        return self._busy["build"] + sum(map(len, self._built.values()))

    def _is_first(self, record: Record) -> bool:
        return self._first is not None and record.program == self._first.program

    def _prepare(self) -> None:
        """Schedule a batch and some spare, and build those that the cost model likes best."""
        size = max(_BATCH, 2 * len(self._workers.workers))
        lessons = self._lessons()
        model = CostModel(lessons, sees_programs=True)
        # Those that were passed over before get another chance, but do not count as new.
        surplus = self._spare(size) + len(self._pool) if model.is_trained else 0
        start, busy = len(self.records), self._busy

        def job(method: str, args: list[object], done: Callable[[Reply], None]) -> Job:
            began, patience = perf_counter(), _REFERENCE_PATIENCE if method == "reference" else 1
            busy[method] += 1

            def finish(reply: Reply) -> None:
                busy[method] -= 1
                self._spent.update({method: 1, f"{method} ms": int(1e3 * (perf_counter() - began))})
                done(reply)

            return Job(method, args, self._settings.timeout * patience, finish)

        def next_job(worker: Worker) -> Job | None:
            if self._first is None and self._requests and not busy["schedule"]:
                request = self._requests.pop()
                return job("schedule", [request], partial(self._scheduled, request))
            if not self._has_reference and not busy["reference"]:
                return job("reference", [], self._referenced)
            if self._first is None:
                return None
            room = min(size - (len(self.records) - start), self._room()) - self._under_way()
            lacking = room + surplus - len(self._pool) - busy["schedule"]
            if room > 0 and lacking > 0 and self._barren < _BARREN:
                self._requests = self._requests or self._search.propose(lacking, lessons)
                if self._requests:
                    request = self._requests.pop(0)
                    return job("schedule", [request], partial(self._scheduled, request))
            if room > 0 and self._pool:
                record = self._take_best(model)
                candidate = Candidate(record, self._scripts[record.program])
                return job("build", [candidate], partial(self._was_built, worker, record))
            return None

        self._workers.run(next_job)
        if self._barren >= _BARREN:
            self._requests.clear()

    def _spare(self, size: int) -> int:
        """How many more candidates than a batch to rank: more, the cheaper they are to schedule."""
        schedule, build = (
            (self._spent[f"{method} ms"] + 1) / (self._spent[method] or 1)
            for method in ("schedule", "build")
        )
        return min(max(int(_SPARE_EFFORT * size * (schedule + build) / schedule), 1), 2 * size)

    def _lessons(self) -> list[Record]:
        seconds = {record.program: record.seconds for record in self.records}
        aliases = [
            replace(r, seconds=seconds[r.program]) for r in self._aliases if r.program in seconds
        ]
        return [record for record in self.records if record.program] + aliases

    def _take_best(self, model: CostModel) -> Record:
        losses = model.predict(self._pool) if model.is_trained else [0.0] * len(self._pool)
        ranks = [(not self._is_first(r), loss) for r, loss in zip(self._pool, losses, strict=True)]
        position = ranks.index(min(ranks))
        record = self._pool.pop(position)
        if model.is_trained:
            self._predicted[record.program] = model.best * math.exp(losses[position])
        return record

    def _is_excused(self, subject: object, reply: Reply) -> bool:
        self._losses[subject] += reply.is_innocent
        return reply.is_innocent and self._losses[subject] < _LOSSES

    def _referenced(self, reply: Reply) -> None:
        if not reply.error:
            self._workers.expect(reply.value)
            self._has_reference = True
        elif not self._is_excused("reference", reply):
            raise Unmeasurable(reply.error)

    def _scheduled(self, request: Request, reply: Reply) -> None:
        if self._is_excused(repr(request), reply):
            self._requests.append(request)
            return
        if reply.error:
            if self._first is None and not reply.is_fatal:  # A fault of the user's code, not luck.
                raise TensorIRError(f"the function could not be scheduled: {reply.error}")
            asked = (Decision(name, o, {o: 1.0}) for name, o in request.wanted.items())
            failed = Record("", "", tuple(asked), error=reply.error)
            self._first = self._first or failed
            self._barren += _BARREN // 8  # These are dear, if the space always hangs.
            if self._room() > self._under_way():
                self._conclude(failed, None, f"scheduling failed: {reply.error}")
            return
        record, script = reply.value
        self._first = self._first or record
        self._search.observe(record)
        if record.program and record.program not in self._scripts:
            self._pool.append(record)
            self._barren = 0
        else:
            self._aliases += [record] * bool(record.program)
            self._barren += 1
        self._scripts[record.program] = script

    def _was_built(self, worker: Worker, record: Record, reply: Reply) -> None:
        if self._is_excused(record.program, reply):
            self._pool.append(record)
        elif reply.error:
            self._conclude(record, None, f"the build failed: {reply.error}")
        else:
            worker.built.add(record.program)
            self._built.setdefault(worker, []).append(record)

    def _next_timing(self, worker: Worker) -> Job | None:
        ready = [(w, r) for w, built in self._built.items() for r in built if r.program in w.built]
        # The model's choice goes first, and gives the others a time to be dropped against.
        ready = [(w, r) for w, r in ready if self._is_first(r)] or ready
        record = next((r for w, r in ready if w is worker), None)
        if record is None or not self._has_reference:
            return None
        self._built[worker].remove(record)
        best = min((r.seconds for r in self.records if r.seconds), default=math.inf)
        done = partial(self._timed, record)
        return Job("measure", [record.program, best], self._settings.timeout, done)

    def _timed(self, record: Record, reply: Reply) -> None:
        if self._is_excused(record.program, reply):
            self._pool.append(record)
        else:
            self._conclude(record, reply.value, reply.error and f"the run failed: {reply.error}")

    def _conclude(self, record: Record, seconds: float | None, error: str) -> None:
        record = self._database.add(self._task, replace(record, seconds=seconds, error=error))
        self.records.append(record)
        self._settings.report(record, self._predicted.get(record.program))

    def _final(self) -> tuple[Record, Winner]:
        model = next((r for r in self.records if r.seconds and self._is_first(r)), None)
        entrants = final.finalists(self.records, model)
        if not entrants:
            raise _nothing_ran([*self.records, *filter(None, [self._first])])
        candidates = [Candidate(record, self._scripts[record.program]) for record in entrants]
        records, times = zip(
            *final.contest(self._workers, candidates, self._settings.timeout), strict=True
        )
        has_model = records[0] is model
        position = final.pick(times, has_model)
        medians = [statistics.median(series) for series in times]
        baseline = medians[0] if has_model else None
        winner = Winner(records[position].id, medians[position], baseline, len(self.records))
        self._database.crown(self._task, winner)
        return records[position], winner


def _nothing_ran(records: Sequence[Record]) -> TensorIRError:
    return TensorIRError(f"no candidate ran correctly. For the first, {records[0].error}")
