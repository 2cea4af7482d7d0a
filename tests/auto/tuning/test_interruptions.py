"""Scripts and notebooks that tune, and are stopped."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from auto.tuning import kit
from auto.tuning.kit import DOUBLE, query, wait_until

pytestmark = kit.TUNING

# It has no __main__ guard. While the file "hold" exists, its second round never ends.
SCRIPT = f"""
import os, pathlib, signal, sqlite3, time, tensorir.auto.tuning.workers
signal.signal(signal.SIGINT, signal.default_int_handler)
print("started", flush=True)
tensorir.auto.tuning.workers._MAX_LOCAL_WORKERS = 2  # More would finish in one round.

def space(sch):
    width = sch.sample_categorical(range(1, 41), [1] * 40)
    if os.path.exists("hold") and sqlite3.connect("records.db").execute("SELECT * FROM trials").fetchall():
        pathlib.Path(f"{{os.getpid()}}.held").touch()
        time.sleep(600)
    sch.split(sch.get_loops("B")[1], [None, width])

history = tensorir.TuningHistory()
tensorir.tune(tensorir.parse({DOUBLE!r}), trials=11, database="records.db", space=space, history=history, timeout=600)
print(len(history.trials), sum(trial.predicted is not None for trial in history.trials))
"""


@contextmanager
def running(folder):
    (folder / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "script.py"], cwd=folder, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


@kit.needs("psutil")
@pytest.mark.slow
def test_a_stopped_search_resumes(tmp_path):
    import psutil

    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def trials():
        return query(tmp_path / "records.db", "SELECT * FROM trials")

    (tmp_path / "hold").touch()
    finished = None
    for how in signal.SIGKILL, signal.SIGINT:
        with running(tmp_path) as child:
            wait_until(lambda: any(tmp_path.glob("*.held")) or child.poll() is not None)
            workers = [worker.pid for worker in psutil.Process(child.pid).children()]
            child.send_signal(how)
            _, errors = child.communicate(timeout=60)
        assert ("KeyboardInterrupt" in errors) == (how == signal.SIGINT)
        assert workers
        wait_until(lambda: all(map(has_ended, workers)))  # noqa: B023
        finished = finished or trials()
        assert len(finished) >= 8 and trials() == finished
        for mark in tmp_path.glob("*.held"):
            mark.unlink()

    (tmp_path / "hold").unlink()
    with running(tmp_path) as child:
        output, errors = child.communicate(timeout=120)
    # The cost model has learnt from the earlier run, and so has a prediction for each new trial.
    assert output == f"started\n11 {11 - len(finished)}\n", errors
    assert trials()[: len(finished)] == finished
    assert len({row[2] for row in trials()}) == len(trials()) == 11


@kit.needs("IPython")
@pytest.mark.slow
def test_a_notebook(tmp_path):
    cells = [
        f"import tensorir\nmod = tensorir.parse({DOUBLE!r})\nWIDTH = 16",
        "def rule(sch, block, target):\n"
        "    sch.split(sch.get_loops(block)[1], [None, WIDTH])\n"
        "    return True",
        "print(tensorir.tune(mod, trials=1, rules=[rule], database='records.db').trace)",
        "tensorir.tune(mod, trials=1, rules=[rule], database='records.db');",
        "WIDTH = 8\nprint(tensorir.tune(mod, trials=1, rules=[rule], database='records.db').trace)",
    ]
    code = (
        "from IPython.core.interactiveshell import InteractiveShell\n"
        f"for cell in {cells!r}: InteractiveShell.instance().run_cell(cell).raise_error()"
    )
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        pytest.fail(done.stdout + done.stderr)
    assert "[None, 16]" in done.stdout and "[None, 8]" in done.stdout
    # The same rule again measures nothing, and a changed one starts a search of its own.
    assert query(tmp_path / "records.db", "SELECT task FROM trials") == [(1,), (2,)]
