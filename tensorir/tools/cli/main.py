"""Running a command: its output, its errors and its exit status."""

from __future__ import annotations

import io
import json
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from tensorir.errors import ScriptError, TensorIRError
from tensorir.ir.printer import display
from tensorir.tools.cli.options import parse_options
from tensorir.tools.cli.output import Output, as_json, as_text

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports those signals


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_options(sys.argv[1:] if arguments is None else arguments)
    try:
        output = _run_command(options)
        _print(output, options.json)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        # Python flushes stdout again at exit, and that must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _BROKEN_PIPE
        print(f"tensorir: error: cannot write the output: {error.strerror}", file=sys.stderr)
        return 1
    return 1 if output.errors else 0


def _run_command(options: Namespace) -> Output:
    # Each command loads only what it needs: `fmt` and `--help` start without LLVM.
    module, _, name = options.handler.rpartition(".")
    command = getattr(import_module(f"tensorir.tools.cli.{module}"), name)
    output = Output()
    with warnings.catch_warnings(record=True) as caught, output.collecting_errors():
        warnings.simplefilter("always", UserWarning)
        try:
            command(options, output)
        except (MemoryError, OSError) as error:
            raise TensorIRError(str(error) or "there is not enough memory") from None
    names = {*options.files, "<stdin>"}
    distinct = dict.fromkeys((str(w.message), w.filename, w.lineno) for w in caught)
    for message, file, line in distinct:
        output.warnings.append(
            ScriptError(message, filename=file, line=line, column=1)
            if file in names
            else TensorIRError(message)
        )
    return output


def _print(output: Output, wants_json: bool) -> None:
    for severity, notes in ("warning", output.warnings), ("error", output.errors):
        for note in notes:
            print(as_text(note, severity), file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A script is UTF-8 whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if wants_json:
        messages = {"errors": output.errors, "warnings": output.warnings}
        listed = {key: [*map(as_json, notes)] for key, notes in messages.items()}
        print(json.dumps({"ok": not output.errors, **output.data, **listed}, allow_nan=False))
    else:
        if output.script:
            display.show(output.script.removesuffix("\n"))
        for line in output.lines:
            print(line)
    sys.stdout.flush()
