"""Everything that trainfeed changes in LLaMA-Factory."""

from collections.abc import Callable, Mapping
from typing import Any

from llamafactory_ext import several_videos, video
from llamafactory_ext.data import DatasetHooks
from trainfeed import activation, patching
from trainfeed.host import Host
from trainfeed.libraries import hooks as libraries
from trainfeed.libraries import patch_embedding
from trainfeed.loop.attachment import attach_to_every_trainer
from trainfeed.monitor import phases
from trainfeed.schedule import tuning
from trainfeed.settings import TRAINER_SETTINGS, Settings

NAME = "LLaMA-Factory"
_OWN_LOOPS = {"use_mca": "the Megatron backend", "use_hyper_parallel": "hyper-parallel training"}
current: DatasetHooks  # of the latest run, for `check` and `prepare`


def install(settings: Settings) -> None:
    """In every process."""
    plugins = patching.module("llamafactory.data.mm_plugin")
    libraries.install(settings)
    if hasattr(plugins, "Qwen3VLPlugin"):
        patching.wrap(plugins.Qwen3VLPlugin, "process_messages", several_videos.expand_each)
    if settings.video:
        patching.replace(plugins, "av", video.FACADE)
        patching.wrap(patching.require(plugins, "MMPluginMixin"), "_get_video_sample_indices", video.choose_frames)


def switch_on(settings: Settings, given: Any, model: Any, data: Any, training: Any, finetuning: Any, *_: Any) -> None:
    """In the main process. `given` is the config or command line, and the rest are its parsed groups."""
    global current
    own_loop = next((text for flag, text in _OWN_LOOPS.items() if getattr(finetuning, flag, False)), None)
    if own_loop := "PPO" if finetuning.stage == "ppo" else own_loop:
        settings.refuse(TRAINER_SETTINGS, f"{own_loop} has a training loop of its own")
    activation.activate(__name__, settings)

    names = (
        given
        if isinstance(given, Mapping)
        else [word.lstrip("-").partition("=")[0].replace("-", "_") for word in given]
    )
    host = Host(
        NAME,
        "tokens" if finetuning.stage in ("pt", "sft") else "samples",
        [name for name in (tuning.WORKERS, tuning.PREFETCH) if name not in names],
        {**vars(model), **vars(data), **vars(finetuning)},
    )
    current = DatasetHooks(host, settings)
    current.install()
    loader = patching.module("llamafactory.model.loader")
    patching.wrap(loader, "patch_model", _mend_patch_embedding)
    patching.wrap_everywhere(loader, "load_model", phases.timed("model_load"))
    if not own_loop:
        attach_to_every_trainer(host)
    activation.announce(f"{NAME} {patching.version_of('llamafactory')}", own_loop)


def _mend_patch_embedding(original: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Here, because on torch 2.9 the loader goes on to refuse any model that has a Conv3d."""
    result = original(model, *args, **kwargs)
    patch_embedding.apply(model, activation.settings().linear_patch_embedding)
    return result
