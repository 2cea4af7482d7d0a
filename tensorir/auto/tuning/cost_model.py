"""The learned cost model: gradient-boosted trees that fit the analytical model's residual."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorir.auto.database import Record
from tensorir.auto.tuning import extras
from tensorir.auto.tuning.requests import as_number, regret

_MIN_RECORDS = 6
_WORST = math.log(4)  # Losses are clipped here: the order of slow candidates does not matter.
_TREES = 60
# Chosen for tens of rows. One thread, because idle OpenMP threads spin while kernels are timed.
# LightGBM estimates a leaf's row count from the weights, and fails on a leaf that turns out empty.
# min_sum_hessian_in_leaf is below any row's weight, so it excludes only empty leaves.
_PARAMETERS = {
    **{"objective": "regression", "learning_rate": 0.1, "num_leaves": 6, "lambda_l2": 0.5},
    **{"min_data_in_leaf": 2, "min_data_in_bin": 1, "min_sum_hessian_in_leaf": 0.1},
    **{"feature_fraction": 0.5, "extra_trees": True, "feature_pre_filter": False},
    **{"num_threads": 1, "verbosity": -1, "force_col_wise": True, "seed": 0},
}


class CostModel:
    """Predicts log(a candidate's time / the best time in the training set).

    Without `sees_programs` it uses only decisions as features, so it can rank candidates that have
    not been scheduled. With too few records it is just the analytical model.
    """

    def __init__(self, records: Sequence[Record], sees_programs: bool) -> None:
        self._sees_programs = sees_programs
        self._slope, self._intercept = 1.0, 0.0
        self._booster: Any = None
        times = [record.seconds for record in records if record.seconds is not None]
        self.best = min(times, default=math.inf)
        if len(times) < _MIN_RECORDS:
            return
        losses = np.array([math.log((r.seconds or math.inf) / self.best) for r in records])
        losses = np.minimum(losses, _WORST)
        weights = np.exp(-losses)  # A search needs the fast candidates ranked well.
        self._fit_line(_regrets(records), losses, weights)
        rows = [self._row(record) for record in records]
        names = dict.fromkeys(name for row in rows for name in row)
        self._columns = [name for name in names if len({row.get(name) for row in rows}) > 1]
        if self._columns:
            lightgbm = extras.load("lightgbm")
            residuals = losses - self._line(records)
            data = lightgbm.Dataset(self._matrix(rows), residuals, weight=weights)
            self._booster = lightgbm.train(_PARAMETERS, data, _TREES)

    @property
    def is_trained(self) -> bool:
        return self._booster is not None

    def predict(self, records: Sequence[Record]) -> list[float]:
        losses = self._line(records)
        if self._booster is not None and records:
            matrix = self._matrix([self._row(record) for record in records])
            losses += self._booster.predict(matrix, num_threads=1)
        return [*map(float, losses)]

    def _fit_line(self, regrets: NDArray[Any], losses: NDArray[Any], weights: NDArray[Any]) -> None:
        """Regress the losses on the analytical model's estimates, with a prior slope of 1."""
        x, y = (values - np.average(values, weights=weights) for values in (regrets, losses))
        prior = 0.05
        slope = ((weights * x * y).sum() + prior) / ((weights * x * x).sum() + prior)
        self._slope = float(np.clip(slope, 0.1, 1.5))
        self._intercept = float(np.average(losses - self._slope * regrets, weights=weights))

    def _line(self, records: Sequence[Record]) -> NDArray[Any]:
        return np.asarray(self._intercept + self._slope * _regrets(records))

    def _row(self, record: Record) -> dict[str, float]:
        row = dict(record.features) if self._sees_programs else {}
        for decision in record.decisions:
            row[f"regret {decision.name}"] = regret(decision)
            if (number := as_number(decision.option)) is None:
                row[f"choice {decision.name}={decision.option}"] = 1
            else:
                row[f"choice {decision.name}"] = number
        return row

    def _matrix(self, rows: Sequence[Mapping[str, float]]) -> NDArray[Any]:
        return np.array([[row.get(name, 0) for name in self._columns] for row in rows], float)


def _regrets(records: Sequence[Record]) -> NDArray[Any]:
    return np.array([sum(map(regret, record.decisions)) for record in records], float)
