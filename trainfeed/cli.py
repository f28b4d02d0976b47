"""The `trainfeed` command. Each subcommand imports only what it needs."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trainfeed._version import __version__
from trainfeed.errors import TrainfeedError
from trainfeed.runtime import packages
from trainfeed.runtime.console import plain

if TYPE_CHECKING:
    from trainfeed.commands.job import Job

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


@contextmanager
def _job(args: argparse.Namespace, only_checks: bool) -> Iterator["Job"]:
    from trainfeed.commands import job

    framework = job.framework_of(args.config)
    if not packages.version_of(framework):
        raise TrainfeedError(f"{str(args.config)!r} is a config for {framework}, which is not installed here.")
    with tempfile.TemporaryDirectory(prefix="trainfeed-") as folder:
        with job.framework_errors(args.config), job.one_at_a_time(args.config, needed=not only_checks):
            if framework == "llamafactory":
                from llamafactory_ext.preflight import load
            else:
                from swift_ext.preflight import load
            loaded = load(args.config, args.overrides, only_checks, folder)
        yield loaded


def _check(args: argparse.Namespace) -> int:
    with _job(args, only_checks=True) as job:
        from trainfeed.commands import check

        result = check.check(job, args.ranks, args.deep)
    _print([json.dumps(result.as_json())] if args.json else result.describe())
    return 0 if result.ok else FOUND_PROBLEMS


def _prepare(args: argparse.Namespace) -> int:
    from trainfeed.commands import prepare

    share = prepare.Share.take()
    with _job(args, only_checks=False) as job:
        prepare.prepare(job, share)
    return 0


def _report(args: argparse.Namespace) -> int:
    from trainfeed.commands import report

    runs = [args.run, args.other] if args.other else [args.run]
    _print(report.report(runs, args.trace, args.steps))
    return 0


def _doctor(args: argparse.Namespace) -> int:
    from trainfeed.commands.doctor import examine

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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("trainfeed", description="Fast video, exact epochs and step timing.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {}
    for name, function, text in (
        ("swift-plugin", _swift_plugin, "print the file to give to ms-swift's --custom_register_path"),
        ("demo", _demo, "fine-tune a tiny model on generated videos, stock beside plugin"),
        ("check", _check, "list the rows that training would lose, and print the step plan"),
        ("prepare", _prepare, "build the frame cache and the tokenized cache"),
        ("report", _report, "rebuild a run's report, or compare two runs"),
        ("doctor", _doctor, "check the installed versions, the hook and the video backends"),
    ):
        commands[name] = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        commands[name].set_defaults(function=function)
    commands["demo"].add_argument(
        "--framework", choices=("llamafactory", "swift"), help="default: whichever is installed"
    )
    commands["demo"].add_argument("--folder", type=Path, help="keep the files here, in place of a temporary folder")
    commands["demo"].add_argument("--seconds", type=_positive, default=120, help="the length of each video")
    for name in ("check", "prepare"):
        commands[name].add_argument(
            "config", type=Path, help="your training config; the framework's own overrides may follow"
        )
    commands["check"].add_argument("--ranks", type=_positive, default=1, help="the number of GPUs to plan for")
    commands["check"].add_argument("--deep", action="store_true", help="decode the frames, not only probe the files")
    commands["check"].add_argument("--json", action="store_true", help="print one JSON object")
    commands["report"].add_argument("run", type=Path, help="a run's output_dir")
    commands["report"].add_argument("other", type=Path, nargs="?", help="a second run, to compare with the first")
    commands["report"].add_argument("--trace", action="store_true", help="also write trace.json, for Perfetto")
    commands["report"].add_argument("--steps", type=_steps, metavar="FIRST-LAST", help="trace only these steps")
    return parser


def main(argv: list[str] | None = None) -> int:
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
