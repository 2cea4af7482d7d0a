import os
import signal

import pytest
from auto.tuning import kit

from tensorir import TensorIRError
from tensorir.auto.tuning.cluster import Remote

pytestmark = [kit.TUNING, kit.needs("distributed")]


@pytest.fixture
def client(tmp_path):
    import distributed

    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.mark.slow
def test_a_killed_worker_costs_no_trial(client, monkeypatch):
    import psutil

    pids, timings = client.run(os.getpid), []

    def kill_at_the_third_timing(remote, method):
        timings.extend([remote._address] * (method == "measure"))
        if method == "measure" and len(timings) == 3:
            os.kill(pids[remote._address], signal.SIGKILL)

    jobs = kit.watch(monkeypatch, Remote, kill_at_the_third_timing)
    sch, history = kit.tune(kit.DOUBLE, trials=6, space=kit.strips(*range(1, 9)), client=client)

    assert timings[2] not in client.nthreads()
    assert len(timings) > 6 and len(set(timings)) > 1
    assert [trial.error for trial in history.trials] == [""] * 6
    kit.assert_timed_alone(jobs)
    kit.assert_doubles(sch)
    assert not any(psutil.Process(pid).children() for pid in client.run(os.getpid).values())


def test_a_client_is_checked():
    with pytest.raises(TensorIRError, match="client must be a Dask Client, but is a str"):
        kit.tune(kit.DOUBLE, client="scheduler")
