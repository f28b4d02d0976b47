"""Defines the `trainfeed` command. Each subcommand imports only what it needs."""

import argparse
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trainfeed._version import __version__
from trainfeed.commands.progress import doing
from trainfeed.errors import TrainfeedError
from trainfeed.runtime import packages
from trainfeed.runtime.console import plain

if TYPE_CHECKING:
    from trainfeed.commands.job import Job
    from trainfeed.commands.tune.adapter import TuneAdapter

FOUND_PROBLEMS, FAILED = 1, 2


def _print(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(map(plain, lines)).encode(encoding, "backslashreplace").decode(encoding))


def _swift_plugin(args: argparse.Namespace) -> int:
    from swift_ext.register import PLUGIN

    print(PLUGIN)
    return 0


def _demo(args: argparse.Namespace) -> int:
    from swift_ext.register import PLUGIN
    from trainfeed.demo.comparison import run

    run(args.framework, args.folder, args.seconds, PLUGIN)
    return 0


def _installed_framework(config: Path) -> str:
    from trainfeed.commands import job

    framework = job.framework_of(config)
    if not packages.version_of(framework):
        raise TrainfeedError(f"{str(config)!r} is a config for {framework}, which is not installed here.")
    return framework


def _loading(config: Path) -> AbstractContextManager[None]:
    """Show progress while loading. Enter it before importing torch or a framework, which takes many seconds."""
    return doing(f"Loading the framework, {str(config)!r} and its data")


@contextmanager
def _job(args: argparse.Namespace, only_checks: bool, out: Path | None = None) -> Iterator["Job"]:
    with tempfile.TemporaryDirectory(prefix="trainfeed-") as folder:
        with _loading(args.config):
            from trainfeed.commands import job
            from trainfeed.commands.check import output

            framework = _installed_framework(args.config)
            with (
                output.around_loading(out) if out else nullcontext(),
                job.framework_errors(args.config),
                job.one_at_a_time(args.config, needed=not only_checks),
            ):
                if framework == "llamafactory":
                    from llamafactory_ext.commands.preflight import load
                else:
                    from swift_ext.commands.preflight import load
                loaded = load(args.config, args.overrides, only_checks, folder)
        yield loaded


def _check(args: argparse.Namespace) -> int:
    with _job(args, only_checks=True, out=args.out) as job, doing("Checking the rows"):
        from trainfeed.commands.check.command import check

        result = check(job, args.ranks, args.deep, args.out)
    _print([json.dumps(result.as_json())] if args.json else result.describe())
    if result.lacks_a_copy:
        return FAILED
    return 0 if result.ok else FOUND_PROBLEMS


def _prepare(args: argparse.Namespace) -> int:
    with doing("Starting"):
        from trainfeed.commands import prepare

    share = prepare.WorkShare.take()
    with _job(args, only_checks=False) as job, doing("Preparing the caches"):
        prepare.prepare(job, share)
    return 0


def _show(args: argparse.Namespace) -> int:
    with doing("Starting"):
        from trainfeed.commands import job
        from trainfeed.commands.show import command, from_run, selection

    if bool(args.run) != (args.step is not None or args.worst is not None):
        raise TrainfeedError("--run goes with --step N or --worst N, and each of those needs --run OUTPUT_DIR.")
    rows = None if args.rows is None else selection.parse(args.rows)
    wanted = from_run.RowsOfRun.load(args.run, args.step, args.worst) if args.run else rows
    framework = _installed_framework(args.config)
    command.check_out_path(args.out)
    with tempfile.TemporaryDirectory(prefix="trainfeed-") as folder:
        with _loading(args.config), job.framework_errors(args.config):
            if framework == "llamafactory":
                from llamafactory_ext.commands.show import LlamaFactoryEncoder as Encoder
            else:
                from swift_ext.commands.show import SwiftEncoder as Encoder  # type: ignore[assignment]
            encoder = Encoder(args.config, args.overrides, folder)
        with doing("Choosing and encoding the rows"):
            lines = command.show(encoder, args.config, wanted, args.out)
    _print(lines)
    return 0


def adapter_of(config: Path, overrides: Iterable[str] = ()) -> "type[TuneAdapter]":
    """Return the tune adapter for the framework that a config is written for."""
    from llamafactory_ext.commands.tune import LlamaFactoryTuneAdapter
    from swift_ext.commands.tune import MegatronTuneAdapter, SwiftTuneAdapter, arguments_of, is_megatron
    from trainfeed.commands import job

    if job.framework_of(config) == "llamafactory":
        return LlamaFactoryTuneAdapter
    return MegatronTuneAdapter if is_megatron(arguments_of(config, list(overrides))) else SwiftTuneAdapter


def _tune(args: argparse.Namespace) -> int:
    started = time.monotonic()
    with doing("Starting"):
        from trainfeed.commands.tune.command import TuneRequest, tune

    _installed_framework(args.config)
    adapter = adapter_of(args.config, args.overrides)
    options = args.overrides, args.launcher, args.memory, args.margin, args.any_batch
    ending = tune(TuneRequest(args.config, args.out, args.minutes, *options), adapter, started)
    _print(ending.lines)
    return ending.status


def _verify(args: argparse.Namespace) -> int:
    with doing("Starting"):
        from trainfeed.commands.verify.command import VerifyRequest, verify

    _installed_framework(args.config)
    request = VerifyRequest(args.config, args.steps, args.overrides, args.launcher, args.out)
    ending = verify(request, adapter_of(args.config, args.overrides))
    _print(ending.lines)
    return ending.status


def _report(args: argparse.Namespace) -> int:
    from trainfeed.commands import report

    runs = [args.run, args.other] if args.other else [args.run]
    _print(report.report(runs, args.trace, args.steps))
    return 0


def _doctor(args: argparse.Namespace) -> int:
    from trainfeed.commands.doctor import examine

    with doing("Loading torch and each video backend"):
        lines = examine()
    _print(f"{line.level:8}{line.text}" for line in lines)
    return FOUND_PROBLEMS if any(line.level == "problem" for line in lines) else 0


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more; got {text!r}")
    return int(text)


def _steps(text: str) -> range:
    first, _, last = text.partition("-")
    if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last)):
        raise argparse.ArgumentTypeError(f"must be a first and a last step, such as 100-200; got {text!r}")
    return range(int(first), int(last) + 1)


def _between(low: float, high: float, wanted: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        with suppress(ValueError):
            if low < float(text) < high:
                return float(text)
        raise argparse.ArgumentTypeError(f"must be {wanted}; got {text!r}")

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("trainfeed", description="Fast video, exact epochs and step timing.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    add_to = {}
    for name, function, text in (
        ("swift-plugin", _swift_plugin, "print the path to pass to ms-swift's --custom_register_path"),
        ("demo", _demo, "fine-tune a tiny model on generated videos, with and without trainfeed"),
        ("check", _check, "list the rows that training would lose, and print the step plan"),
        ("show", _show, "write an HTML page that shows the frames, tokens and loss mask of some rows"),
        ("prepare", _prepare, "build the frame cache and the tokenized cache"),
        ("tune", _tune, "find the fastest and the safest settings for a config by running short trials"),
        ("verify", _verify, "run the first steps with and without trainfeed, and compare the results"),
        ("report", _report, "rebuild a run's report, or compare two runs"),
        ("doctor", _doctor, "check the installed versions, the start-up hook and the video backends"),
    ):
        command = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        command.set_defaults(function=function)
        add_to[name] = command.add_argument
    add_to["demo"]("--framework", choices=("llamafactory", "swift"), help="default: whichever is installed")
    add_to["demo"]("--folder", type=Path, help="keep the files here (default: a temporary folder)")
    add_to["demo"]("--seconds", type=_positive, default=120, help="length of each video (default: 120)")
    for name in ("check", "show", "prepare", "tune", "verify"):
        add_to[name]("config", type=Path, help="your training config; you can add the framework's overrides after it")
    add_to["check"]("--ranks", type=_positive, default=1, help="number of GPUs to plan for (default: 1)")
    add_to["check"]("--deep", action="store_true", help="also decode the frames (slower)")
    add_to["check"]("--json", action="store_true", help="print the result as one JSON object")
    text = "write bad_media.txt, and a copy of each data file without its bad rows, to this folder"
    add_to["check"]("--out", type=Path, metavar="DIR", help=text)
    text = "rows to show, such as 1,7 or a.jsonl:3-5 (default: shortest, median, longest, one for each problem)"
    add_choice = subparsers.choices["show"].add_mutually_exclusive_group().add_argument
    add_choice("--rows", help=text)
    add_choice("--step", type=_positive, metavar="N", help="show the rows of this step of --run")
    add_choice("--worst", type=_positive, metavar="N", help="show the N rows of --run whose loss stays highest")
    add_to["show"]("--run", type=Path, metavar="OUTPUT_DIR", help="a run that was trained with this config")
    add_to["show"]("--out", type=Path, default="show.html", metavar="FILE", help="default: show.html")
    amount = _between(0, math.inf, "a number above 0")
    fraction = _between(0, 1, "a fraction between 0 and 1, such as 0.25")
    add_to["tune"]("--minutes", type=amount, default=30, metavar="N", help="time limit (default: 30)")
    add_to["tune"]("--out", type=Path, default="tuned", metavar="DIR", help="output folder (default: tuned)")
    text = "the fraction of memory that safe.yaml leaves free (default: 0.25)"
    add_to["tune"]("--margin", type=fraction, default=0.25, metavar="FRACTION", help=text)
    add_to["tune"]("--memory", type=amount, metavar="GIB", help="memory limit for each GPU (on CPUs, for each rank)")
    add_to["tune"]("--any-batch", action="store_true", help="also allow batch sizes that change the result")
    add_to["verify"]("--steps", type=_positive, default=5, metavar="N", help="steps to run (default: 5)")
    add_to["verify"]("--out", type=Path, metavar="DIR", help="keep the logs here (must be shared by all ranks)")
    for name in ("tune", "verify"):
        text = "the command that trains {config} (default: the framework's own)"
        add_to[name]("--launcher", metavar="COMMAND", help=text)
    add_to["report"]("run", type=Path, help="a run's output_dir")
    add_to["report"]("other", type=Path, nargs="?", help="a second run, to compare with the first")
    add_to["report"]("--trace", action="store_true", help="also write trace.json, for Perfetto")
    add_to["report"]("--steps", type=_steps, metavar="FIRST-LAST", help="trace only these steps")
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run the command and return its exit status: 0 if all is well, 1 if it found problems, 2 if it failed."""
    parser = _parser()
    args, overrides = parser.parse_known_args(argv)
    if overrides and not hasattr(args, "config"):
        parser.error(f"unrecognized arguments: {' '.join(map(plain, overrides))}")
    args.overrides = overrides
    try:
        return int(args.function(args))
    except TrainfeedError as error:
        print("trainfeed:", "\n".join(map(plain, str(error).splitlines())), file=sys.stderr)
        return FAILED
