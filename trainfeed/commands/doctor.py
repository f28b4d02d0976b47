"""`trainfeed doctor`: checks the installed packages. It imports no heavy package, so it works if they are broken."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from trainfeed._version import __version__
from trainfeed.runtime import packages

# The oldest and the newest release that the tests run.
SUPPORTED = {
    "llamafactory": ("0.9.4", "0.9.5"),
    "ms-swift": ("3.12.6", "4.6.0"),
    "transformers": ("4.51.3", "5.19.0"),
    "av": ("14.2.0", "18.1.1"),
    "qwen-vl-utils": ("0.0.14", "0.0.14"),
}
Level = Literal["ok", "note", "problem"]
# Each applies if all its requirements, which are separated by spaces, are met.
_KNOWN_BAD: list[tuple[Level, str, str]] = [
    ("problem", "ms-swift>=4.6 datasets<4.7", "ms-swift fails to load any dataset. Run: pip install datasets==4.8.4"),
    ("note", "ms-swift>=4.6 llamafactory", "they need different versions of datasets. Give each its own environment"),
    ("note", "torch==2.9.*", "Conv3d is very slow on CUDA. With trainfeed on, the patch embedding avoids it"),
    ("note", "transformers<4.52", "runs end an epoch early. trainfeed fixes that"),
    ("note", "transformers<4.55", "an epoch's short last step gets too little weight. Upgrade to 4.55.4 or later"),
    ("note", "transformers<5", "resuming within an epoch repeats and misses rows. trainfeed fixes that"),
    (
        "problem",
        "transformers>=5.2,<5.4 llamafactory",
        "each loss is divided by the accumulation steps twice. Install transformers 5.6.0",
    ),
]
_BACKENDS = {"av": "import av", "torchcodec": "from torchcodec.decoders import VideoDecoder", "decord": "import decord"}
_HOOK = "import sys; sys.exit(not any(getattr(f, 'name', '') == 'llamafactory.hparams.parser' for f in sys.meta_path))"
_PROBE_S = 120


class DoctorLine(NamedTuple):
    """One line of the output."""

    level: Level
    text: str


def _release(version: str) -> Version:
    try:
        return Version(Version(version).base_version)
    except InvalidVersion:
        return Version("0")


def check_versions(installed: Mapping[str, str]) -> Iterator[DoctorLine]:
    """Yield a line for each supported package, and for each known problem with the installed versions."""
    for name, (oldest, newest) in SUPPORTED.items():
        if version := installed.get(name):
            if _release(version) < Version(oldest):
                text = f"{name} {version} is older than {oldest}, the oldest supported. Upgrade it"
                yield DoctorLine("problem", text)
            elif _release(version) > Version(newest):
                risk = "A run stops with an error if a function that trainfeed patches is missing"
                yield DoctorLine("note", f"{name} {version} is newer than {newest}, the newest tested. {risk}")
            else:
                yield DoctorLine("ok", f"{name} {version} (supported: {oldest} to {newest})")
    if not {"llamafactory", "ms-swift"} & set(installed):
        yield DoctorLine("note", "neither LLaMA-Factory nor ms-swift is installed")
    for level, condition, text in _KNOWN_BAD:
        parts = {part.name: part.specifier for part in map(Requirement, condition.split())}
        if all(name in installed and _release(installed[name]) in span for name, span in parts.items()):
            yield DoctorLine(level, f"{' with '.join(f'{name} {installed[name]}' for name in parts)}: {text}")


def _failure(code: str) -> str | None:
    """Run `code` in a new interpreter, where a crash cannot reach us. Return the reason if it fails."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, errors="replace", timeout=_PROBE_S
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_PROBE_S} s"
    errors = [line for line in done.stderr.splitlines() if "Error" in line]
    return (errors[-1][:200] if errors else f"exit status {done.returncode}") if done.returncode else None


def check_environment(installed: Mapping[str, str]) -> Iterator[DoctorLine]:
    """Yield lines that say whether the start-up hook runs, and whether torch and the video decoders load."""
    if _failure(_HOOK):
        is_off = os.environ.get("TRAINFEED_NO_HOOK")
        why = "TRAINFEED_NO_HOOK is set" if is_off else "this kind of install skips .pth files"
        text = f"the start-up hook does not run, because {why}. Use: python -m llamafactory_ext train x.yaml"
        yield DoctorLine("problem" if "llamafactory" in installed else "note", text)
    else:
        yield DoctorLine("ok", "the start-up hook runs")
    for name, code in {"torch": "import torch", **_BACKENDS}.items():
        is_needed = name in ("torch", "av")
        if name not in installed and is_needed:
            yield DoctorLine("problem", f"{name} is not installed")
        elif name not in installed:
            yield DoctorLine("ok", f"{name} is not installed (optional)")
        elif reason := _failure(code):
            yield DoctorLine("problem" if is_needed else "note", f"{name} {installed[name]} does not load: {reason}")
        else:
            yield DoctorLine("ok", f"{name} {installed[name]} loads")


def examine() -> list[DoctorLine]:
    """Run all checks, and return their lines."""
    names = {*SUPPORTED, *_BACKENDS, *(Requirement(part).name for _, when, _ in _KNOWN_BAD for part in when.split())}
    installed = {name: version for name in names if (version := packages.version_of(name))}
    own = DoctorLine("ok", f"trainfeed {__version__} on Python {sys.version.split()[0]}")
    return [own, *check_versions(installed), *check_environment(installed)]
