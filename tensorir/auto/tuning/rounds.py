"""Tuning one function, in rounds.

In the first phase of a round, all workers schedule and build candidates. In the second, each host
times one kernel at a time and does nothing else.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

from tensorir.auto.database import Database, Decision, Record, Winner
from tensorir.auto.tuning import final_round
from tensorir.auto.tuning.cost_model import CostModel
from tensorir.auto.tuning.evaluator import Candidate
from tensorir.auto.tuning.requests import Request
from tensorir.auto.tuning.search import Search
from tensorir.auto.tuning.worker_process import Reply
from tensorir.auto.tuning.workers import Job, Worker, WorkerPool
from tensorir.errors import ScheduleError, TensorIRError
from tensorir.schedule import Trace

_BATCH = 8
_RANKING_SHARE = 0.1  # the share of a round for candidates that are scheduled only to be ranked
_MAX_DUPLICATES = 48  # After this many duplicates in a row, the search space counts as exhausted.
_REFERENCE_TIMEOUTS = 30  # The unscheduled program gets this multiple of the timeout.
_MAX_LOSSES = 3  # A candidate fails after this many workers were lost while running it.


class Unmeasurable(Exception):
    """The unscheduled program does not run on random arguments."""


@dataclass(frozen=True)
class Settings:
    trials: int
    timeout: float
    report: Callable[[Record, float | None], None]  # gets each trial, and its predicted time


class TuningRun:
    def __init__(
        self, pool: WorkerPool, database: Database, task: int, search: Search, settings: Settings
    ) -> None:
        self._workers, self._database, self._task = pool, database, task
        self._search, self._settings = search, settings
        self.records: list[Record] = []  # the trials
        self._aliases: list[Record] = []  # other decisions that led to a program already seen
        self._seen: set[str] = set()  # programs, including those of earlier runs
        self._scripts: dict[str, str] = {}  # by trace, for those that the space gave in this run
        self._authors: dict[str, Worker] = {}  # by program, who scheduled it
        self._requests = [Request()]
        self._pending: list[Record] = []  # scheduled, and not yet chosen
        self._built: dict[Worker, list[Record]] = {}
        self._predicted: dict[str, float] = {}
        self._losses = Counter[object]()
        self._busy = Counter[str]()  # jobs that are running, by method
        self._spent = Counter[str]()  # jobs by method, and their milliseconds
        self._first: Record | None = None  # what the analytical model chose
        self._duplicates = 0
        self._has_reference = False
        for record in database.records(task):
            if not record.program or record.program not in self._seen:
                self._seen.add(record.program)
                self.records.append(record)
            if record.program:
                search.observe(record)

    def winners(self) -> Iterator[tuple[Record, Winner]]:
        """First an earlier run's winner, if that run made enough trials; then a new winner."""
        winner = self._database.winner(self._task)
        if winner is not None and winner.among >= max(self._settings.trials, len(self.records)):
            yield from ((record, winner) for record in self.records if record.id == winner.trial)
        yield self._complete()

    def is_own(self, record: Record) -> bool:
        """Whether the caller's space is known to give a record's trace. Only then may its unchecked
        steps stay unchecked, so a stored record that has any is scheduled again to find out."""
        if record.trace not in self._scripts and _has_unchecked_steps(record):
            request = Request({decision.name: decision.option for decision in record.decisions})
            self._workers.refresh()
            worker = self._workers.workers[0]
            reply = self._workers.ask(worker, "schedule", [request], self._settings.timeout)
            if not reply.error:
                self._scripts[reply.value.record.trace] = reply.value.script
        return record.trace in self._scripts

    def _complete(self) -> tuple[Record, Winner]:
        """Run the remaining trials, and then the final round."""
        while self._first is None or not self._has_reference or self._wants_more():
            self._workers.refresh()
            self._prepare()
            self._workers.run(self._next_timing, alone=True)
            # The rest were built by a process that has exited.
            self._pending += [record for records in self._built.values() for record in records]
            self._built.clear()
        return self._final()

    def _wants_more(self) -> bool:
        """Whether trials remain, and there may be candidates for them."""
        has_new = self._duplicates < _MAX_DUPLICATES and not self._search.is_exhausted
        return self._remaining() > 0 and bool(has_new or self._requests or self._pending)

    def _remaining(self) -> int:
        """The trials left. The model's choice is measured even if an earlier run used them up."""
        is_due = any(self._is_first(record) for record in self._pending)
        return max(self._settings.trials - len(self.records), is_due)

    def _in_progress(self) -> int:
        return self._busy["build"] + sum(map(len, self._built.values()))

    def _is_first(self, record: Record) -> bool:
        return self._first is not None and record.program == self._first.program

    def _prepare(self) -> None:
        """Schedule somewhat more than a batch, and build those that the cost model ranks best."""
        size = max(_BATCH, 2 * len(self._workers.workers))
        training_set = self._training_set()
        model = CostModel(training_set, sees_programs=True)
        # Candidates left from earlier rounds are ranked again, but do not count as new.
        surplus = self._spare(size) + len(self._pending) if model.is_trained else 0
        start, busy = len(self.records), self._busy

        def job(method: str, args: list[object], done: Callable[[Reply], None]) -> Job:
            began, factor = perf_counter(), _REFERENCE_TIMEOUTS if method == "reference" else 1
            busy[method] += 1

            def finish(reply: Reply) -> None:
                busy[method] -= 1
                self._spent.update({method: 1, f"{method} ms": int(1e3 * (perf_counter() - began))})
                done(reply)

            return Job(method, args, self._settings.timeout * factor, finish)

        def next_job(worker: Worker) -> Job | None:
            if self._first is None and self._requests and not busy["schedule"]:
                request = self._requests.pop()
                return job("schedule", [request], partial(self._scheduled, worker, request))
            if not self._has_reference and not busy["reference"]:
                return job("reference", [], self._referenced)
            if self._first is None:
                return None
            room = min(size - (len(self.records) - start), self._remaining()) - self._in_progress()
            lacking = room + surplus - len(self._pending) - busy["schedule"]
            if room > 0 and lacking > 0 and self._duplicates < _MAX_DUPLICATES:
                self._requests = self._requests or self._search.propose(lacking, training_set)
                if self._requests:
                    request = self._requests.pop(0)
                    return job("schedule", [request], partial(self._scheduled, worker, request))
            if room > 0 and self._pending:
                record = self._take_best(model, worker, room)
                candidate = Candidate(record, self._scripts[record.trace])
                return job("build", [candidate], partial(self._was_built, worker, record))
            return None

        self._workers.run(next_job)
        if self._duplicates >= _MAX_DUPLICATES:
            self._requests.clear()

    def _spare(self, size: int) -> int:
        """How many extra candidates to schedule and rank: more if scheduling is cheap."""
        schedule, build = (
            (self._spent[f"{method} ms"] + 1) / (self._spent[method] or 1)
            for method in ("schedule", "build")
        )
        return min(max(int(_RANKING_SHARE * size * (schedule + build) / schedule), 1), 2 * size)

    def _training_set(self) -> list[Record]:
        seconds = {record.program: record.seconds for record in self.records}
        timed = (record for record in self._aliases if record.program in seconds)
        aliases = [replace(record, seconds=seconds[record.program]) for record in timed]
        return [record for record in self.records if record.program] + aliases

    def _take_best(self, model: CostModel, worker: Worker, room: int) -> Record:
        """One of the best `room`. A worker builds its own faster, since it need not parse them."""
        losses = model.predict(self._pending) if model.is_trained else [0.0] * len(self._pending)
        ranks = [(not self._is_first(r), x) for r, x in zip(self._pending, losses, strict=True)]
        best = sorted(range(len(ranks)), key=ranks.__getitem__)[:room]
        own = (n for n in best if self._authors.get(self._pending[n].program) is worker)
        position = next(own, best[0])
        record = self._pending.pop(position)
        if model.is_trained:
            self._predicted[record.program] = model.best * math.exp(losses[position])
        return record

    def _should_retry(self, subject: object, reply: Reply) -> bool:
        self._losses[subject] += reply.is_lost
        return reply.is_lost and self._losses[subject] < _MAX_LOSSES

    def _referenced(self, reply: Reply) -> None:
        if not reply.error:
            self._workers.expect(reply.value)
            self._has_reference = True
        elif not self._should_retry("reference", reply):
            raise Unmeasurable(reply.error)

    def _scheduled(self, worker: Worker, request: Request, reply: Reply) -> None:
        if self._should_retry(repr(request), reply):
            self._requests.append(request)
            return
        if reply.error:
            if self._first is None and not reply.is_fatal:  # a bug in the user's rules
                raise TensorIRError(f"the function could not be scheduled: {reply.error}")
            asked = (Decision(name, o, {o: 1.0}) for name, o in request.wanted.items())
            failed = Record("", "", tuple(asked), error=reply.error)
            self._first = self._first or failed
            self._duplicates += _MAX_DUPLICATES // 8  # Failures count more: each may be a timeout.
            if self._remaining() > self._in_progress():
                self._add_trial(failed, None, f"scheduling failed: {reply.error}")
            return
        record, script = reply.value
        self._first = self._first or record
        self._search.observe(record)
        if record.program and record.program not in self._seen:
            self._pending.append(record)
            self._authors[record.program] = worker
            self._duplicates = 0
        else:
            self._aliases += [record] * bool(record.program)
            self._duplicates += 1
        self._seen.add(record.program)
        self._scripts[record.trace] = script

    def _was_built(self, worker: Worker, record: Record, reply: Reply) -> None:
        if self._should_retry(record.program, reply):
            self._pending.append(record)
        elif reply.error:
            self._add_trial(record, None, f"the build failed: {reply.error}")
        else:
            worker.built.add(record.program)
            self._built.setdefault(worker, []).append(record)

    def _next_timing(self, worker: Worker) -> Job | None:
        ready = [(w, r) for w, built in self._built.items() for r in built if r.program in w.built]
        # The model's choice goes first, so that slower candidates can stop early.
        ready = [(w, r) for w, r in ready if self._is_first(r)] or ready
        record = next((r for w, r in ready if w is worker), None)
        if record is None or not self._has_reference:
            return None
        self._built[worker].remove(record)
        best = min((r.seconds for r in self.records if r.seconds), default=math.inf)
        done = partial(self._timed, record)
        timed = (
            r
            for r in self.records
            if r.seconds and r.seconds < 8 * best and r.trace in self._scripts
        )
        yardstick = next((Candidate(r, self._scripts[r.trace]) for r in timed), None)
        return Job("measure", [record.program, best, yardstick], self._settings.timeout, done)

    def _timed(self, record: Record, reply: Reply) -> None:
        if self._should_retry(record.program, reply):
            self._pending.append(record)
        else:
            self._add_trial(record, reply.value, reply.error and f"the run failed: {reply.error}")

    def _add_trial(self, record: Record, seconds: float | None, error: str) -> None:
        record = self._database.add(self._task, replace(record, seconds=seconds, error=error))
        self.records.append(record)
        self._settings.report(record, self._predicted.get(record.program))

    def _final(self) -> tuple[Record, Winner]:
        model = next((r for r in self.records if r.seconds and self._is_first(r)), None)
        finalists = final_round.finalists(self.records, model)
        if not finalists:
            first = next(filter(None, [*self.records, self._first]))
            raise TensorIRError(f"no candidate ran correctly. For the first, {first.error}")
        candidates = [
            Candidate(x, self._scripts[x.trace] if self.is_own(x) else "") for x in finalists
        ]
        timeout = self._settings.timeout
        records, times = final_round.time_interleaved(self._workers, candidates, timeout)
        has_model = records[0] is model
        position = final_round.pick(times, has_model)
        medians = [statistics.median(series) for series in times]
        baseline = medians[0] if has_model else None
        winner = Winner(records[position].id, medians[position], baseline, len(self.records))
        self._database.set_winner(self._task, winner)
        return records[position], winner


def _has_unchecked_steps(record: Record) -> bool:
    try:
        return not all(inst.is_checked for inst in Trace.from_json(record.trace).insts)
    except ScheduleError:
        return False
