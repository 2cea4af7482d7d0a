"""The features that the cost model sees of a program."""

import pytest
from auto.tuning.kit import DOUBLE

import tensorir
from tensorir.auto.cost.machine import Machine
from tensorir.auto.tuning.features import features_of


def test_features_tell_schedules_apart():
    def features(steps):
        sch = tensorir.Schedule(tensorir.parse(DOUBLE.replace("64", "1024")))
        steps(sch, *sch.get_loops("B"))
        machine = Machine(tensorir.Target(), cores=2, l1=32 << 10, l2=512 << 10)
        return features_of(sch.mod["main"], sch.trace, machine)

    plain = features(lambda sch, i, j: None)
    swapped = features(lambda sch, i, j: sch.reorder(j, i))
    assert swapped["operations"] == plain["operations"]
    assert swapped["strided"] > plain["strided"] == 0
    assert swapped["traffic_l1"] == pytest.approx(plain["traffic_l1"] + 4, abs=0.01)  # 16 to a line
    vector = features(lambda sch, i, j: sch.vectorize(sch.split(j, [None, 16])[1]))
    assert vector["instructions"] < plain["instructions"] and vector["scalar"] == 0
    threaded = features(lambda sch, i, j: sch.parallel(i))
    assert threaded["instructions_per_core"] == pytest.approx(plain["instructions"] - 1, abs=0.01)
