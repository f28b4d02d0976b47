"""Compares a model's shared forward pass with its plain one, on the run's own device and kernels.

The batch is made up, so that all ranks check at the same point whatever their rows are, and in little memory.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from trainfeed.prefix.attention import SharedAttention, as_bias
from trainfeed.prefix.model_hooks import ModelHooks
from trainfeed.runtime.patching import Original, Patches

_GRID = [1, 4, 4]
# Each row: its video, and the seeds and lengths of the texts that follow. The first three rows share a video, the first
# two also a question, and the last has the same text as the first but another video.
_ROWS = ((0, (1, 36), (2, 9)), (0, (1, 36), (3, 5)), (0, (4, 14)), (1, (1, 36), (2, 9)))
_WORDS = 200  # every tokenizer of these families starts with the 256 bytes
# The relative differences that rounding explains. float32 may run as TF32. Errors add up over the layers, so each
# attention call is also checked by itself, against a tighter limit.
_LIMITS = {"one layer": (0.005, 0.03), "all layers": (0.02, 0.15)}  # in float32, and in 16 bits


def why_it_differs(
    hooks: ModelHooks, model: Module, device: torch.device, autocast: Callable[[], AbstractContextManager[Any]]
) -> str | None:
    """Run both passes of `model`, which may be wrapped by an engine, and return how they disagree, or None."""
    parts, differences, states = hooks.parts, list[tuple[str, float, bool]](), list[torch.Tensor]()
    inputs = _made_up_batch(parts.with_head.config, device)

    class CheckedAttention(SharedAttention):
        def __call__(self, kernel: Original, module: Module, *given: torch.Tensor, **options: Any) -> torch.Tensor:
            shared = super().__call__(kernel, module, *given, **options)
            rows = [self.batch.to_rows(one.transpose(1, 2)).transpose(1, 2) for one in given]
            is_seen = torch.ones(1, 1, rows[0].shape[2], rows[0].shape[2], device=shared.device).tril().bool()
            mask = as_bias(is_seen, given[0].dtype) if parts.attention == "eager" else None
            plain = self.batch.from_rows(kernel(module, *rows, mask, **options)[0])
            differences.append(("one layer", _difference(shared, plain), shared.dtype != torch.float32))
            return shared

    with _changing_nothing(hooks, model, device) as patches, autocast():
        patches.on_undo(parts.decoder.register_forward_hook(lambda *call: states.append(call[-1][0])).remove)
        patches.replace(hooks, "shares", False)
        plain_shapes = _shapes(model(**inputs))
        patches.replace(hooks, "shares", True)
        patches.replace(hooks, "attention_class", CheckedAttention)
        shared_shapes = _shapes(model(**inputs))
    if not differences:
        return "the model did not share a batch that it should have"
    if shared_shapes != plain_shapes:
        return "the shared pass gave outputs of other shapes than the plain one"
    is_real, is_half = inputs["attention_mask"].bool().to(states[0].device), differences[0][2]
    differences.append(("all layers", _difference(states[1][is_real], states[0][is_real]), is_half))
    for where, difference, is_half in differences:
        if not difference <= _LIMITS[where][is_half]:
            return f"the shared pass differed from the plain one by {difference:.1%} in {where}"
    return None


@contextmanager
def _changing_nothing(hooks: ModelHooks, model: Module, device: torch.device) -> Iterator[Patches]:
    """Run without gradients and dropout, and restore the random generators afterwards."""
    devices = {"devices": []} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
    with Patches() as patches, torch.no_grad(), torch.random.fork_rng(**devices):
        for module in model.modules():
            patches.set(module, "training", False)
        patches.set(hooks.parts.base, "rope_deltas", None)
        yield patches


def _made_up_batch(config: Any, device: torch.device) -> dict[str, Any]:
    vision = config.vision_config
    patch_values = 3 * vision.temporal_patch_size * vision.patch_size**2
    patches = _GRID[0] * _GRID[1] * _GRID[2]
    video = torch.full((patches // vision.spatial_merge_size**2,), config.video_token_id)

    def seeded(seed: int) -> torch.Generator:
        return torch.Generator().manual_seed(seed)

    rows = []
    for _, *texts in _ROWS:
        first, *rest = (torch.randint(_WORDS, (length,), generator=seeded(seed)) for seed, length in [(0, 3), *texts])
        rows.append(torch.cat([first, video, *rest]))
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
        "position_ids": torch.arange(ids.shape[1]).repeat(4, len(ids), 1),
        "pixel_values_videos": torch.cat([torch.randn(patches, patch_values, generator=seeded(n)) for n, *_ in _ROWS]),
        "video_grid_thw": torch.tensor([_GRID] * len(ids)),
    }
    return {**{name: value.to(device) for name, value in inputs.items()}, "use_cache": False}


def _shapes(outputs: object) -> list[torch.Size]:
    return [leaf.shape for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)]


def _difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))
