"""Evolutionary search over the auto-scheduler's decisions.

Scheduling a candidate costs about as much as building it, so evolution works on lists of decisions
and not on programs. The candidates scheduled so far form a decision tree. As far as it goes, it
predicts the decisions that a request leads to, and so whether the request is new. Beyond that, a
child is assumed to face the same choices as its parent.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence

from tensorir.auto.database import Decision, Record
from tensorir.auto.decisions import SHARPNESS
from tensorir.auto.tuning.cost_model import CostModel
from tensorir.auto.tuning.requests import Request, regret, weights

Genome = tuple[Decision, ...]
Path = tuple[str, ...]

_GENERATIONS, _OFFSPRING = 3, 96
_PARENTS = 8
_IMMIGRANTS, _CROSSOVERS = 0.1, 0.25  # shares of the offspring; the rest are mutations
_UNRANKED = 0.125  # the share of proposals that the cost model does not rank
_NOISE = 0.04  # Noise on predictions, so that a batch is diverse.
_LEAST_WEIGHT = 0.02  # Every option can be drawn, whatever the analytical model estimates.


class Search:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._choices: dict[Path, Decision] = {}  # the next choice after each path of options
        self._taken: set[Path] = set()  # every prefix of a scheduled or requested path
        self._ends: set[Path] = set()
        self._genomes: list[Genome] = []
        self._idle = Counter[str]()  # how often changing a choice has left the program the same
        self._by_program: dict[str, Genome] = {}

    def observe(self, record: Record) -> None:
        """Record a scheduled candidate, whether or not its program is new."""
        path = _path(record.decisions)
        for depth, decision in enumerate(record.decisions):
            self._choices.setdefault(path[:depth], decision)
            self._taken.add(path[: depth + 1])
        self._ends.add(path)
        self._genomes.append(record.decisions)
        if record.program:
            first = _wanted(self._by_program.setdefault(record.program, record.decisions))
            self._idle.update(d.name for d in record.decisions if first.get(d.name) != d.option)

    def propose(self, count: int, measured: Sequence[Record]) -> list[Request]:
        """Up to `count` requests for new candidates; none if the space is exhausted."""
        if not self._genomes:  # Nothing has been scheduled yet.
            return [Request({}, SHARPNESS, self._rng.getrandbits(32)) for _ in range(count)]
        model = CostModel(measured, sees_programs=False)
        timed = sorted((r for r in measured if r.seconds), key=lambda r: r.seconds or 0)
        # The analytical model's choice is always a parent, since its one timing may be noisy.
        parents = [*(record.decisions for record in timed[:_PARENTS]), self._genomes[0]]
        scores: dict[Path, float] = {}
        offspring: dict[Path, Genome] = {}
        unsorted: list[Path] = []
        for _ in range(_GENERATIONS if model.is_trained else 1):
            children = (self._child(parents) for _ in range(max(_OFFSPRING, 4 * count)))
            new = {_path(child): child for child in children}
            new = {p: child for p, child in new.items() if p not in offspring and self._is_new(p)}
            losses = model.predict([Record("", "", child) for child in new.values()])
            for path, loss in zip(new, losses, strict=True):
                scores[path] = loss + self._rng.gauss(0, _NOISE)
            offspring |= new
            unsorted = unsorted or list(new)
            fittest = sorted(offspring, key=scores.__getitem__)[: _PARENTS // 2]
            parents = [*parents[: _PARENTS // 2], *(offspring[path] for path in fittest)]
        ranked = sorted(offspring, key=scores.__getitem__) if model.is_trained else unsorted
        unranked = sum(self._rng.random() < _UNRANKED for _ in range(count))
        paths = list(dict.fromkeys([*unsorted[:unranked], *ranked]))[:count]
        return self._requests([offspring[path] for path in paths], count)

    @property
    def is_exhausted(self) -> bool:
        return bool(self._genomes) and next(self._untried(), None) is None

    def _requests(self, genomes: list[Genome], count: int) -> list[Request]:
        """If evolution finds too few new candidates, add untried branches of the tree."""
        for genome in genomes:
            self._claim(_path(genome))
        if len(genomes) < count:
            rest = sorted(self._untried(), key=lambda genome: sum(map(regret, genome)))
            for genome in rest[: count - len(genomes)]:
                self._claim(_path(genome))
                genomes.append(genome)
        return [Request(_wanted(genome)) for genome in genomes]

    def _claim(self, path: Path) -> None:
        """Mark a path as taken, as far as the tree is known. Scheduling it reveals the rest."""
        self._ends.add(path)
        known = next((n for n in range(len(path)) if path[:n] not in self._choices), len(path))
        self._taken.add(path[:known])

    def _is_new(self, path: Path) -> bool:
        return path not in self._ends

    def _untried(self) -> Iterator[Genome]:
        for path, decision in self._choices.items():
            for option in decision.costs:
                if (*path, option) not in self._taken:
                    steps = enumerate((*path, option))
                    yield tuple(self._choices[path[:n]]._replace(option=o) for n, o in steps)

    def _child(self, parents: Sequence[Genome]) -> Genome:
        rng = self._rng
        parent, other = (parents[int(len(parents) * rng.random() ** 2)] for _ in "ab")
        kind = rng.random()
        if kind < _IMMIGRANTS or not parent:
            return self._predict(Request({}, SHARPNESS, rng.getrandbits(32)), parent)
        # Either keep all of the parent's decisions, or only those that differ from the analytical
        # model's, which can then adapt the others to the change.
        keeps_all = rng.random() < 0.5
        wanted = {d.name: d.option for d in parent if keeps_all or regret(d) > 0}
        if kind < _IMMIGRANTS + _CROSSOVERS and other is not parent:
            wanted |= {d.name: d.option for d in other if rng.random() < 0.5}
        else:
            for _ in range(rng.choice((1, 1, 1, 2, 2, 3))):
                wanted |= self._mutation(parent)
        return self._predict(Request(wanted), parent)

    def _mutation(self, parent: Genome) -> dict[str, str]:
        changes, odds = [], []
        for decision in parent:
            others = weights(decision.costs, SHARPNESS)
            del others[decision.option]
            # A choice with many options gets more mutations, but not in proportion.
            share = 1 / (math.sqrt(len(others)) * (1 + self._idle[decision.name]) ** 2)
            changes += [{decision.name: option} for option in others]
            odds += [share * max(weight, _LEAST_WEIGHT) for weight in others.values()]
        return self._rng.choices(changes, odds)[0]

    def _predict(self, request: Request, parent: Genome) -> Genome:
        """The decisions to which a request will probably lead."""
        genome: list[Decision] = []
        path: Path = ()
        while known := self._choices.get(path):
            genome.append(request.decide(known.name, known.costs))
            path = (*path, genome[-1].option)
        if path not in self._ends:
            asked = {decision.name for decision in genome}
            genome += [request.decide(d.name, d.costs) for d in parent if d.name not in asked]
        return tuple(genome)


def _path(genome: Genome) -> Path:
    return tuple(decision.option for decision in genome)


def _wanted(genome: Genome) -> dict[str, str]:
    return {decision.name: decision.option for decision in genome}
