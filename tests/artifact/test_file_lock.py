import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorir.artifact import file_lock
from tensorir.artifact.file_lock import locked


def test_one_owner_at_a_time_through_any_link(tmp_path):
    (path := tmp_path / "count").write_text("0")
    (link := tmp_path / "link").symlink_to(path)

    def increment(name):
        with locked(name):
            count = int(path.read_text())
            time.sleep(0.001)
            path.write_text(str(count + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment, [path, link] * 20))
    assert path.read_text() == "40"
    assert sorted(tmp_path.iterdir()) == [path, link]


@pytest.mark.parametrize(("host", "lease"), [(None, 1e9), ("another", 0.05)])
def test_a_killed_owner_loses_the_lock(tmp_path, monkeypatch, host, lease):
    code = """import os, pathlib, sys
from tensorir.artifact.file_lock import locked
with locked(pathlib.Path(sys.argv[1])):
    os._exit(0)"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "file"], check=True)
    assert list(tmp_path.iterdir())
    if host:
        monkeypatch.setattr(file_lock.socket, "gethostname", lambda: host)
    monkeypatch.setattr(file_lock, "LEASE_SECONDS", lease)
    with locked(tmp_path / "file"):
        pass
    assert not list(tmp_path.iterdir())
