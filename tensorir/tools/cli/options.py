"""The commands and their options."""

from __future__ import annotations

import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence

from tensorir import __version__
from tensorir.ir.printer.functions import DIALECTS

STDIN = "-"
_PAIR = re.compile(r"(\w+)=(.+)", re.S)
_MODEL_PAIR = re.compile(r"([^=]+)=(.+)", re.S)  # Names such as "input.1" are common in models.
_MODEL_COMMANDS = "explain", "build", "run", "bench", "tune"
_MODEL_OPTIONS = "shape", "save", "profile", "page"


def parse_options(arguments: Sequence[str]) -> Namespace:
    """The result has `handler`, `json`, `files`, `values`, and `file`, the first of `files`."""
    top, commands = _parsers()
    if not arguments or arguments[0] not in commands:
        top.parse_args(arguments or ["--help"])
        top.error("the command must be the first argument")
    parser = commands[arguments[0]]
    options = parser.parse_intermixed_args(arguments[1:])  # which argparse's subcommands cannot do

    options.files, options.values = [], {}
    pattern = _MODEL_PAIR if any(map(_is_model, options.words)) else _PAIR
    for word in options.words:
        pair = pattern.fullmatch(word) if options.takes_values else None
        if pair is None or (not options.files and os.path.exists(word)):
            options.files.append(word)
        elif options.values.setdefault(pair[1], pair[2]) != pair[2]:
            parser.error(f"{pair[1]} is given twice")
    if len(options.files) > 1 and not options.takes_many:
        form = ", and values as NAME=VALUE" * options.takes_values
        parser.error(f"unexpected {options.files[1]}: it takes one script{form}")
    if not options.files:
        if sys.stdin is None or sys.stdin.isatty():
            parser.error(f"give a script, or {STDIN} to read standard input")
        options.files = [STDIN]
    options.file = options.files[0]
    if any(map(_is_model, options.files)):
        _use_model_command(arguments[0], options, parser)
    elif given := [name for name in _MODEL_OPTIONS if getattr(options, name, None)]:
        parser.error(f"--{given[0]} is for an .onnx model, and not for a script")
    return options


def _is_model(path: str) -> bool:
    return path.lower().endswith(".onnx")


def _use_model_command(name: str, options: Namespace, parser: ArgumentParser) -> None:
    if name not in _MODEL_COMMANDS:
        parser.error(
            f"it takes a script; the commands for a model are {', '.join(_MODEL_COMMANDS)}"
        )
    unusable = {"run": ["function"], "bench": ["function"], "tune": ["output", "seed"]}
    for option in unusable.get(name, ()):
        if getattr(options, option) is not None:
            parser.error(f"--{option} is for a script, and not for a model")
    if name == "tune" and options.database is None:
        parser.error("tuning a model needs --database, to keep the results in")
    options.handler = f"models.{name}"


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    top = ArgumentParser(
        prog="tensorir",
        description="Format, check, compile, run and tune the kernels of a script. "
        f"{', '.join(_MODEL_COMMANDS)} also take a whole model, as an .onnx file.",
        epilog="Scripts are parsed, never run. `tensorir COMMAND --help` lists its options.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"tensorir {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(handler: str, summary: str, many: bool = False, values: str = "") -> ArgumentParser:
        name = handler.rpartition(".")[2]
        words = "[FILE ...]" if many else "[FILE]" + " [NAME=VALUE ...]" * bool(values)
        parser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}. {values}",
            usage=f"tensorir {name} [options] {words}",
            allow_abbrev=False,
        )
        parser.add_argument("words", nargs="*", metavar="FILE", help="default: standard input")
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        parser.set_defaults(handler=handler, takes_many=many, takes_values=bool(values))
        return parser

    fmt = command("formatting.fmt", "format kernels in the standard style", many=True)
    check = command("compiling.check", "find errors without running a kernel", many=True)
    lower = command("compiling.lower", "print the lowered program")
    explain = command("compiling.explain", "summarize what the compiler does with the kernels")
    source = command("compiling.source", "print the generated CUDA, OpenCL or LLVM source")
    build = command("compiling.build", "write a library and its C header")
    given = "NAME=VALUE sets a buffer to a .npy file, or a scalar or symbolic size to a number."
    run = command("running.run", "run a kernel on .npy files", values=given)
    bench = command("running.bench", "time a kernel", values=f"{given} Other buffers are random.")
    tune = command(
        "running.tune",
        "search for a fast schedule, and print the scheduled script",
        values="NAME=VALUE sets the value of a scalar or symbolic size for measuring.",
    )

    targets = 'such as "llvm -mcpu=znver3", "cuda -arch=sm_80" or "opencl"'
    check.add_argument("--target", help=f"also lower for this target, {targets}")
    for parser in lower, explain, source, build, run, bench, tune:
        parser.add_argument("--target", default="llvm", help=f"{targets} (default: this CPU)")
    for parser in lower, explain, source, build, run, bench:
        parser.add_argument("--auto", action="store_true", help="schedule automatically first")
        parser.add_argument(
            "--database", metavar="PATH", help="like --auto, with the results that `tune` stored"
        )
    explain.add_argument("--function", metavar="NAME", help="default: every public function")
    for parser in run, bench:
        parser.add_argument("--function", metavar="NAME", help="default: main, or the only one")
    for name in _MODEL_COMMANDS:
        commands.choices[name].add_argument(
            "--shape",
            metavar="NAME=SIZES",
            type=_shape,
            action="append",
            default=[],
            help="compile a model for one size (batch=1), or give an input's shape "
            "(image=batch,3,224,224); may be repeated",
        )

    fmt.add_argument("--dialect", choices=DIALECTS, help="default: each kernel keeps its own")
    fmt.add_argument(
        "--expand", action="store_true", help="replace constants and macros with their values"
    )
    modes = fmt.add_mutually_exclusive_group()
    modes.add_argument("--write", action="store_true", help="rewrite the files")
    modes.add_argument("--check", action="store_true", help="fail if a file would change")

    lower.add_argument("--to", metavar="PASS", help="stop after this pass (CPU targets)")
    source.add_argument(
        "--format", default="", help="instead: ptx or sass for CUDA, or asm for a CPU"
    )
    source.add_argument("-o", "--output", metavar="PATH", help="write the source to this file")
    for parser in lower, tune:
        parser.add_argument("-o", "--output", metavar="PATH", help="write the script to this file")
    build.add_argument("-o", "--output", metavar="PATH", required=True, help="a .so or a .o")
    run.add_argument(
        "-o",
        "--output",
        metavar="NAME=PATH",
        type=_pair,
        action="append",
        default=[],
        help="save this buffer as .npy instead of printing it; may be repeated",
    )
    run.add_argument("--save", metavar="FOLDER", help="save a model's outputs there, as .npy")
    run.add_argument("--emulate", action="store_true", help="run CUDA on the CPU")
    bench.add_argument(
        "--repeat", metavar="N", type=_count, default=10, help="at least N samples (default: 10)"
    )
    bench.add_argument("--profile", action="store_true", help="also time each kernel of a model")
    bench.add_argument("--page", metavar="PATH", help="write a model's profile as an HTML page")
    tune.add_argument(
        "--trials",
        metavar="N",
        type=_count,
        default=64,
        help="trials per function, or for a whole model (default: 64)",
    )
    tune.add_argument("--database", metavar="PATH", help="store trials here, and resume from them")
    tune.add_argument("--seed", metavar="N", type=int, help="the random seed of the search")
    return top, commands.choices


def _pair(word: str) -> tuple[str, str]:
    if not (pair := _MODEL_PAIR.fullmatch(word)):
        raise ArgumentTypeError(f"name the buffer too, as in C={word}")
    return pair[1], pair[2]


def _shape(word: str) -> tuple[str, int | list[int | str]]:
    if not (pair := _MODEL_PAIR.fullmatch(word)):
        raise ArgumentTypeError(f"expected batch=1 or image=1,3,224,224, but got {word}")
    if pair[2].isdecimal():
        return pair[1], int(pair[2])
    sizes = [size.strip() for size in pair[2].removesuffix(",").split(",")]
    if not all(size.isdecimal() or size.isidentifier() for size in sizes):
        raise ArgumentTypeError(f"each size must be a count or a name, but got {word}")
    return pair[1], [int(size) if size.isdecimal() else size for size in sizes]


def _count(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise ArgumentTypeError(f"expected a positive integer, but got {word}")
    return int(word)
