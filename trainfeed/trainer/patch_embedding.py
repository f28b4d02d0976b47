"""Runs a patch embedding's Conv3d as the equal matrix product. On torch 2.9 the convolution is very slow on CUDA."""

import torch

from trainfeed.errors import SettingsError
from trainfeed.runtime import console
from trainfeed.runtime.patching import Patches


class PatchProduct(torch.nn.Module):
    """A Conv3d that runs as a matrix product. It keeps the Conv3d's parameters, so checkpoints do not change."""

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        if tuple(patches.shape[2:]) != tuple(self.kernel_size):  # a whole clip, where Qwen gives one patch a row
            return torch.nn.functional.conv3d(patches, self.weight, self.bias, self.kernel_size)
        return torch.nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)[..., None, None, None]


def is_slow_torch() -> bool:
    """Return whether this version of torch has the slow Conv3d."""
    return torch.__version__.split(".")[:2] == ["2", "9"]


def _convolutions(model: torch.nn.Module) -> list[torch.nn.Conv3d]:
    layers = [module for module in model.modules() if type(module) is torch.nn.Conv3d]
    plain = [layer for layer in layers if (layer.padding, layer.dilation, layer.groups) == ((0, 0, 0), (1, 1, 1), 1)]
    return [layer for layer in plain if layer.stride == layer.kernel_size]


def has_slow_convolution(model: torch.nn.Module) -> bool:
    """Return whether the model has a patch embedding that this torch runs slowly, and that nothing has fixed."""
    fixed_by_swift = hasattr(torch.nn.Conv3d, "_original_forward")
    return is_slow_torch() and not fixed_by_swift and bool(_convolutions(model))


def apply(patches: Patches, model: torch.nn.Module, setting: bool | None) -> None:
    """Convert the model's patch embeddings. `setting` is `linear_patch_embedding`; None follows the torch version."""
    if not (is_slow_torch() if setting is None else setting):
        return
    convolutions = _convolutions(model)
    for module in convolutions:
        patches.set(module, "__class__", PatchProduct)
    if convolutions:
        console.say("The patch embedding runs as a matrix product.")
    if setting and not any(isinstance(module, PatchProduct) for module in model.modules()):
        raise SettingsError("linear_patch_embedding cannot apply: the model has no Conv3d patch embedding. Remove it.")
