import io
import json
import shlex
import sys
from typing import NamedTuple

import pytest

from tensorir.tools.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def tensorir(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(line, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return Done(status, *capsys.readouterr())

    return run
