"""Tuning records in a SQLite file. docs/tuning.md describes the format.

Each trial is its own transaction, so finished trials survive a killed process, and several
processes can share the file.
"""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from tensorir.errors import KernelError, TensorIRError
from tensorir.runtime import num_threads
from tensorir.runtime.gpu_kernel import device_name
from tensorir.target import Target
from tensorir.target.host import host

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"TIRt")
_SMALLEST_FILE = 512  # one page
_LOCK_SECONDS = 60  # how long to wait for another process's lock

_TABLES = (
    """CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    hash TEXT NOT NULL, target TEXT NOT NULL, cpu TEXT NOT NULL, threads INTEGER NOT NULL,
    sizes TEXT NOT NULL, space TEXT NOT NULL, function TEXT NOT NULL, script TEXT NOT NULL,
    UNIQUE (hash, target, cpu, threads, sizes, space))""",
    """CREATE TABLE trials (
    id INTEGER PRIMARY KEY, task INTEGER NOT NULL REFERENCES tasks,
    program TEXT NOT NULL, trace TEXT NOT NULL, decisions TEXT NOT NULL, features TEXT NOT NULL,
    seconds REAL, error TEXT NOT NULL)""",
    "CREATE INDEX trials_of_task ON trials (task)",
    """CREATE TABLE winners (
    task INTEGER PRIMARY KEY REFERENCES tasks, trial INTEGER NOT NULL REFERENCES trials,
    seconds REAL NOT NULL, model_seconds REAL, among INTEGER NOT NULL)""",
)
_KEY = "hash = ? AND target = ? AND cpu = ? AND threads = ?"


@dataclass(frozen=True)
class Platform:
    """The target and the machine of a measurement. Only times on one platform are comparable."""

    target: str
    cpu: str
    threads: int

    @staticmethod
    def here(target: Target) -> Platform:
        """For a GPU, `cpu` is the device's name, or "" if there is none."""
        if gpu := target.gpu:
            limits = f"{target.arch} threads={gpu.max_threads} shared={gpu.max_shared_bytes}"
            try:
                return Platform(limits, device_name(target), 0)
            except KernelError:
                return Platform(limits, "", 0)
        machine = target.machine
        words = [machine.triple, machine.cpu, ",".join(sorted(target.features))]
        words += [f"num-cores={target.num_cores}"] * (target.num_cores is not None)
        return Platform(" ".join(words), host().cpu, num_threads())


class Source(NamedTuple):
    """A function's name and its module's script. Traces refer to the names in that script."""

    function: str
    script: str


class Decision(NamedTuple):
    """A choice that the auto-scheduler made. Options are identified by their `repr`."""

    name: str
    option: str
    costs: Mapping[str, float]


@dataclass(frozen=True)
class Record:
    """A candidate and its measurement. If scheduling failed, `program` and `trace` are empty."""

    program: str  # the structural hash of the scheduled function
    trace: str
    decisions: tuple[Decision, ...]
    features: Mapping[str, float] = field(default_factory=dict)
    seconds: float | None = None
    error: str = ""
    id: int = 0


class Winner(NamedTuple):
    trial: int
    seconds: float
    model_seconds: float | None
    among: int  # how many trials there were to choose from


class Database:
    """A tuning database. With no path, it is in memory and lasts as long as this object."""

    def __init__(self, path: str | os.PathLike[str] | None, *, create: bool) -> None:
        self._path = None if path is None else as_path(path)
        place = ":memory:"
        if self._path is not None:
            place = f"{self._path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
            # SQLite would treat a one-byte file as empty, and overwrite it.
            if self._path.is_file() and 0 < self._path.stat().st_size < _SMALLEST_FILE:
                raise self._damaged("it is too short")
        with self._translating_errors():
            self._sql = sqlite3.connect(place, _LOCK_SECONDS, isolation_level=None, uri=True)
        try:
            with self._transaction("DEFERRED"):
                self._is_blank = self._inspect()
            if create:
                self._prepare()
        except BaseException:
            self._sql.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._sql.close()

    def task(
        self, digest: str, platform: Platform, sizes: Sequence[float], space: str, new: Source
    ) -> tuple[int, Source]:
        """Find or create a tuning task. Returns its id, and its source as first recorded."""
        key = (digest, *astuple(platform), json.dumps(sizes), space)
        with self._transaction("IMMEDIATE"):
            self._sql.execute(
                "INSERT OR IGNORE INTO tasks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", (*key, *new)
            )
            query = (
                f"SELECT id, function, script FROM tasks WHERE {_KEY} AND sizes = ? AND space = ?"
            )
            task, *source = self._sql.execute(query, key).fetchone()
        return task, Source(*source)

    def add(self, task: int, record: Record) -> Record:
        """Commit a record to disk, and return it with its id."""
        texts = record.program, record.trace, *map(json.dumps, (record.decisions, record.features))
        with self._transaction("IMMEDIATE"):
            cursor = self._sql.execute(
                "INSERT INTO trials VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
                (task, *texts, record.seconds, record.error),
            )
        return replace(record, id=cursor.lastrowid or 0)

    def records(self, task: int) -> list[Record]:
        columns = "id, program, trace, decisions, features, seconds, error"
        rows = self._select(f"SELECT {columns} FROM trials WHERE task = ? ORDER BY id", task)
        records = []
        for number, program, trace, decisions, features, seconds, error in rows:
            try:
                decisions = tuple(_decision(*item) for item in json.loads(decisions))
                features = {name: float(value) for name, value in json.loads(features).items()}
                if seconds is not None and not seconds > 0:
                    raise ValueError(f"it took {seconds} seconds")
            except (ValueError, TypeError, AttributeError) as reason:
                raise self._damaged(f"trial {number} cannot be read: {reason}") from None
            records.append(Record(program, trace, decisions, features, seconds, error, number))
        return records

    def set_winner(self, task: int, winner: Winner) -> None:
        with self._transaction("IMMEDIATE"):
            self._sql.execute("REPLACE INTO winners VALUES (?, ?, ?, ?, ?)", (task, *winner))

    def winner(self, task: int) -> Winner | None:
        query = "SELECT trial, seconds, model_seconds, among FROM winners WHERE task = ?"
        return next((Winner(*row) for row in self._select(query, task)), None)

    def best(self, digest: str, platform: Platform) -> list[tuple[Source, str]]:
        """The traces that ran correctly, best first.

        A single timing is noisy, so the winners of a final round come first. Times at different
        sizes are not comparable, so traces are grouped by their sizes, the newest task first.
        """
        if self._is_blank:
            return []
        query = f"""
            WITH fitting AS (
                SELECT *, max(id) OVER (PARTITION BY sizes) AS latest FROM tasks WHERE {_KEY})
            SELECT function, script, trace
            FROM fitting JOIN trials ON trials.task = fitting.id
            LEFT JOIN winners ON winners.trial = trials.id
            WHERE trials.seconds IS NOT NULL
            ORDER BY latest DESC, winners.seconds IS NULL, winners.seconds, trials.seconds"""
        rows = self._select(query, digest, *astuple(platform))
        return [(Source(function, script), trace) for function, script, trace in rows]

    def _inspect(self) -> bool:
        """Whether the file is empty. Raises unless it is that, or a valid tuning database."""
        owner, version = self._pragma("application_id"), self._pragma("user_version")
        if not (owner or version or self._sql.execute("SELECT 1 FROM sqlite_master").fetchall()):
            return True
        if owner != _APPLICATION_ID:
            raise TensorIRError(
                f"{self._path} is a SQLite file, but not a tuning database",
                hint="The file is unchanged. Give another path.",
            )
        if version != VERSION:
            raise TensorIRError(
                f"the database {self._path} has format version {version}, not {VERSION}",
                hint="The file is unchanged. Upgrade tensorir, or give another path.",
            )
        tables = {name for (name,) in self._sql.execute("SELECT name FROM sqlite_master")}
        if missing := {"tasks", "trials", "winners"} - tables:
            raise self._damaged(f"it has no table {min(missing)}")
        if (finding := self._pragma("quick_check(1)")) != "ok":
            raise self._damaged(" ".join(str(finding).split()))
        return False

    def _prepare(self) -> None:
        with self._transaction("IMMEDIATE"):
            if self._is_blank and self._inspect():  # Another process may have done this.
                for statement in _TABLES:
                    self._sql.execute(statement)
                self._sql.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._sql.execute(f"PRAGMA user_version = {VERSION}")
        self._is_blank = False

    def _select(self, query: str, *values: object) -> list[Any]:
        with self._translating_errors():
            return self._sql.execute(query, values).fetchall()

    def _pragma(self, name: str) -> object:
        return self._sql.execute(f"PRAGMA {name}").fetchone()[0]

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        with self._translating_errors(), self._sql:
            self._sql.execute(f"BEGIN {kind}")
            yield

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            # The statements are fixed, so a plain SQLITE_ERROR means a missing table or column.
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise self._damaged(str(error)) from None
            raise TensorIRError(f"cannot use the database {self._path}: {error}") from None

    def _damaged(self, reason: str) -> TensorIRError:
        return TensorIRError(
            f"{self._path} is damaged, or is not a tuning database: {reason}",
            hint="The file is unchanged. Restore it from a copy, or give another path.",
        )


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise TensorIRError(f"database must be the path of a file, but is {path!r}")
    return Path(os.fsdecode(path))


def _decision(name: str, option: str, costs: Mapping[str, float]) -> Decision:
    if option not in costs or not all(cost > 0 for cost in costs.values()):
        raise ValueError(f"the decision {name} does not fit its options")
    return Decision(str(name), option, costs)
