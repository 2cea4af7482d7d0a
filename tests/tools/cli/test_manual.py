"""The commands of docs/command-line.md, in order. In what they print, "..." is any text."""

import re
import shlex
from pathlib import Path

from support.gpu import needs_cxx
from support.tools import needs_packages

from tensorir.tools.cli.options import _parsers

PAGE = (Path(__file__).parents[3] / "docs" / "command-line.md").read_text(encoding="utf-8")


@needs_cxx
@needs_packages("cloudpickle", "lightgbm", "tqdm")
def test_the_commands_print_what_it_shows(tensorir):
    for text, name in re.findall(r"^```python\n(# (\S+)\n.*?)^```$", PAGE, re.M | re.S):
        Path(name).write_text(text)
    sessions = "".join(re.findall(r"^```console\n(.*?)^```$", PAGE, re.M | re.S))
    for entry in re.split(r"^\$ ", sessions, flags=re.M)[1:]:
        line, _, shown = entry.partition("\n")
        if line.startswith("python -c "):
            exec(shlex.split(line)[2], {})
            continue
        done = tensorir(line.removeprefix("tensorir "))
        pattern = re.escape(shown).replace(re.escape("..."), ".*")
        assert re.fullmatch(pattern, done.err + done.out), (line, done)
        assert done.status == (": error: " in shown)
    made = {"b.npy", "lowered.py", "tuned.db", "tuned.py", "libscale.so", "libscale.h"}
    assert made <= {path.name for path in Path().iterdir()}


def test_it_has_every_command_and_option():
    for name, parser in _parsers()[1].items():
        assert f"| `{name} FILE" in PAGE
        options = {action.option_strings[0] for action in parser._actions if action.option_strings}
        assert [option for option in options - {"-h"} if f"`{option}" not in PAGE] == []
