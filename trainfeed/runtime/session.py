"""Defines the session, which holds the settings, the patches and other shared state while trainfeed is on."""

import atexit
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeVar

from trainfeed._version import __version__
from trainfeed.errors import HookError
from trainfeed.runtime import batch_transfer, console, machine, signals
from trainfeed.runtime.distributed import World
from trainfeed.runtime.heartbeat import Heartbeat
from trainfeed.runtime.patching import Original, Patches, Wrapper
from trainfeed.settings import VIDEO_SETTINGS, Settings

S = TypeVar("S", bound="Session")


class RunHooks:
    """The points at which a command follows or steers a run, as `tune` and `verify` do. By default they do nothing."""

    repeats_rows = False  # the command swaps batches, so an epoch's rows do not add up and no report is worth drawing

    def before_training(self, trainer: Any) -> None:
        """Called before the trainer's `train`."""

    def adjust_sharding(self, sharding_spec: Any) -> Any:
        """Return the `ShardingSpec` that the training loader is to use."""
        return sharding_spec

    def on_loader(self, loader: Any) -> None:
        """Called with the training loader, before the plan is checked."""

    def on_begin(self, run_info: Any, collator: Any) -> None:
        """Called before the plan is printed."""

    def on_batches(self, step_batches: Any) -> None:
        """Called with each step's `StepBatches`."""

    def on_step_end(self) -> None:
        """Called once the monitor has ended a step."""


class Session:
    """The state of one run. It is opened once and closed once. A subclass applies its patches in `install`.

    Forked workers inherit it. Spawned workers open their own copy when they unpickle it.
    """

    # Patches apply to a whole process, so it must know their owners. Later sessions wrap the earlier ones' patches.
    _open: ClassVar[list["Session"]] = []
    # That of `trainfeed.enable`. It is never opened, and its patches are installed only while no session is open.
    fallback: ClassVar["Session | None"] = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.id = uuid.uuid4().hex
        self.patches = Patches()
        self.hooks = RunHooks()
        self.world = World.of_launcher()
        self.heartbeat = Heartbeat()
        self.phases: dict[str, float] = defaultdict(float)  # seconds spent before the first step
        self.map_workers = 0  # in a worker of a dataset map, how many there are
        self.is_bypassed = False  # whether a template has been seen to read video without our reader
        self._has_joined = False
        self._owner: int | None = None  # the process that opened it

    def install(self) -> None:
        """Apply the patches that the main process and all its workers need, through `self.patches`."""

    def open(self: S) -> S:
        """Turn trainfeed on in this process, and return the session."""
        assert self._owner is None, "a session opens once"
        self._owner = os.getpid()
        self.heartbeat = Heartbeat.create()
        atexit.register(self._remove_files)
        self._enter()
        return self

    def _enter(self) -> None:
        if Session.fallback:
            Session.fallback.patches.undo()
        Session._open.append(self)
        try:
            batch_transfer.install(self.patches)
            self._share_cores()
            self.install()
            if self.settings.save_on_signal and self._owner:  # from the start: packing workers precede the loop
                signals.shield_workers(self.patches)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Undo all patches. Sessions that were opened later close first, since their wrappers call ours."""
        if not self.is_open:
            return
        while Session._open[-1] is not self:
            Session._open[-1].close()
        Session._open.pop()
        self.patches.undo()
        if self._owner == os.getpid():
            self.world.leave()
        self._remove_files()
        atexit.unregister(self._remove_files)
        Session.set_fallback(Session.fallback)

    @staticmethod
    def set_fallback(session: "Session | None") -> None:
        """Choose the session whose patches apply while none is open. If they cannot be applied, there is none."""
        if Session.fallback:
            Session.fallback.patches.undo()
        Session.fallback = session
        try:
            if session and not Session._open:
                session.install()
        except BaseException:
            Session.set_fallback(None)
            raise

    def _remove_files(self) -> None:
        if self._owner == os.getpid():
            self.heartbeat.remove()

    def __enter__(self: S) -> S:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self in Session._open

    @classmethod
    def find(cls: type[S]) -> S | None:
        """Return the latest open session of this class, or None."""
        return next((session for session in reversed(Session._open) if isinstance(session, cls)), None)

    @classmethod
    def current(cls: type[S]) -> S:
        """Return the latest open session of this class. Raise HookError if there is none."""
        if (session := cls.find()) is None:
            raise HookError("trainfeed is not switched on in this process.")
        return session

    @staticmethod
    def close_all() -> None:
        """Close every open session of this process."""
        if Session._open:
            Session._open[0].close()

    def __reduce__(self) -> tuple[Callable[..., "Session"], tuple[object, ...]]:
        return _unpickle, (type(self), self.settings, self.id, self.world.without_group(), self.heartbeat.folder)

    def join(self, timeout_s: float) -> World:
        """Connect the ranks, so that `world` can communicate. The first call is a collective."""
        if not self._has_joined:
            self.world, self._has_joined = World.join(timeout_s), True
            self._share_cores()
            if self.world.no_gloo:
                console.say(
                    f"The ranks cannot reach each other over gloo ({self.world.no_gloo}), so trainfeed uses the "
                    "default process group, which waits for the device. Set GLOO_SOCKET_IFNAME to the network "
                    "interface that joins the nodes."
                )
        return self.world

    def _share_cores(self) -> None:
        if self.world.ranks_on_own_cores:
            self.patches.on_undo(machine.share_cores(self.world.ranks_on_own_cores))

    def decoder_threads(self) -> int:
        """Return this process's decoder threads: its share of the cores among the machine's ranks and workers."""
        return machine.decoder_threads(self.world.local_size, machine.loader_workers() or self.map_workers)

    def sharing_reads(self, hold_all: bool = False) -> AbstractContextManager[None]:
        """Return a context in which the last few reads are reused. With `hold_all`, all reads in it are kept."""
        return nullcontext()

    def share_reads(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Wrap a micro-batch so that it reuses its reads. GRPO and GKD read each prompt's video many times in one."""
        with self.sharing_reads(hold_all=True):
            return original(*args, **kwargs)

    def timing(self, phase: str) -> Wrapper:
        """Return a wrapper that adds each call's time to `phases[phase]`."""

        def timed(original: Original, /, *args: object, **kwargs: object) -> object:
            started = time.perf_counter()
            try:
                return original(*args, **kwargs)
            finally:
                self.phases[phase] += time.perf_counter() - started

        return timed

    def _has_read(self) -> bool:
        return False

    def describe_reader(self) -> str:
        """Return the reader and its settings, in a few words."""
        video = self.settings.video
        if video is None or self.is_bypassed:
            return "the framework's own reader"
        reader = f"{'pyav' if video.backend == 'auto' else video.backend}, {video.sampling} sampling"
        if video.cache_dir:
            reader += f", {video.cache_format} frame cache of {video.cache_gb:g} GB in {video.cache_dir!r}"
        is_certain = self._has_read() or self is Session.fallback
        return reader if is_certain else f"{reader}, unless the model's template has a reader of its own"

    def describe(self) -> list[str]:
        """Return the lines about the settings that a run prints before its first step."""
        settings = self.settings
        others = [
            f"{name}={getattr(settings, name)}" for name in sorted(settings.given) if not name.startswith("video_")
        ]
        return [f"Video: {self.describe_reader()}", f"Other settings: {', '.join(others) or 'the defaults'}"]

    def announce(self, framework: str) -> None:
        """Print that trainfeed is on. This comes first, since loading the data and the model can take an hour."""
        # It is not yet known which reader the template will use, so ours is named only if the user configured it.
        is_asked_for = any(name in self.settings.given for name in VIDEO_SETTINGS)
        console.say(f"trainfeed {__version__} is on, in {framework}" + f" ({self.describe_reader()})" * is_asked_for)


def _unpickle(kind: type[Session], settings: Settings, session_id: str, world: World, folder: str | None) -> Session:
    """Return the session in the process that unpickles it. A forked process has it already."""
    for known in Session._open:
        if known.id == session_id:
            return known
    session = kind(settings)
    session.id, session.world, session.heartbeat = session_id, world, Heartbeat(folder)
    session._enter()
    return session
