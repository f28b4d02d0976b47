"""Runs inside a training process, and reads back what the vision tower and the language model are really given.

The tower's input is turned back into pictures, whose barcodes say which frames they are. Each vector that the language
model gets is then looked up among the outputs of the tower and of the embedding. So nothing here trusts the batch.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch

from support.clips import read_barcode

_GRID_TOWERS = ("VisionTransformerPretrainedModel", "VLVisionModel", "VLMoeVisionModel", "Qwen3_5VisionModel")
_GRID_TOWERS += ("OmniVisionEncoder", "OmniMoeVisionEncoder", "Glm4vVisionModel")
_TILE_TOWERS = ("InternVLVisionModel", "CLIPVisionModel", "SiglipVisionModel")
_PROJECTORS = ("MultiModalProjector", "Gemma4MultimodalEmbedder")
_LANGUAGE_MODELS = ("TextModel", "Qwen2Model", "LlamaModel")


class Patch(NamedTuple):
    """One token of a picture."""

    frames: tuple  # the barcodes of the one or two frames that it was made from
    y: int = 0  # its place in the grid, where the family has one
    x: int = 0


def _barcode(picture):
    """Read a C x H x W picture, however it was normalized. Every barcode has both black and white."""
    picture = picture.detach().float().permute(1, 2, 0).numpy()
    low, high = picture.min(axis=(0, 1)), picture.max(axis=(0, 1))
    return read_barcode((picture - low) / np.maximum(high - low, 1e-6) * 255)


def _patches_of_grids(pixels, grids):
    side, patches = round((pixels.shape[-1] // 6) ** 0.5), []
    for (t, h, w), own in zip(grids.tolist(), pixels.split(grids.prod(-1).tolist()), strict=True):
        blocks = own.reshape(t, h // 2, w // 2, 2, 2, 3, 2, side, side).permute(0, 6, 5, 1, 3, 7, 2, 4, 8)
        for pair in blocks.reshape(t, 2, 3, h * side, w * side):
            frames = tuple(map(_barcode, pair))
            patches += [Patch(frames, y, x) for y in range(h // 2) for x in range(w // 2)]
    return patches


def _patches_of_gemma(pixels, places):
    patches = []
    for own, place in zip(pixels, places, strict=True):
        w, h = (place.max(dim=0).values + 1).tolist()
        picture = own[: h * w].reshape(h, w, 16, 16, 3).permute(4, 0, 2, 1, 3).reshape(3, h * 16, w * 16)
        patches += [Patch((_barcode(picture),))] * (h * w // 9)
    return patches


def _keys(vectors):
    return [vector.tobytes() for vector in vectors.detach().float().flatten(0, -2).numpy()]


class _Readback:
    def __init__(self, note):
        self.note, self.passes = note, itertools.count()
        self.meanings = {}  # a token id or a Patch, by vector
        self.seen = []  # what a tower was last given, for its projector
        self.positions = None

    def learn(self, vectors, meanings):
        keys = _keys(vectors)
        assert len(keys) % len(meanings) == 0
        each = len(keys) // len(meanings)
        self.meanings.update({key: meanings[at // each] for at, key in enumerate(keys)})

    def __call__(self, module, args, kwargs, output):
        name, given = type(module).__name__, [*args, *kwargs.values()]
        if isinstance(module, torch.nn.Embedding):
            self.learn(output, given[0].ravel().tolist())
        elif name in _TILE_TOWERS:
            self.seen = [Patch((_barcode(tile),)) for tile in given[0]]
        elif name.endswith(_GRID_TOWERS):
            patches = _patches_of_grids(given[0], kwargs.get("grid_thw", given[1]))
            for features in [output.pooler_output, *(output.get("deepstack_features") or [])]:
                self.learn(features, patches)
        elif name == "Gemma4VisionModel":
            self.seen = _patches_of_gemma(*given[:2])
        elif name.endswith(_PROJECTORS):
            self.learn(output, self.seen)
        elif name.endswith("RotaryEmbedding") and "Vision" not in name:
            self.positions = kwargs.get("position_ids", given[1])
        elif name.endswith(_LANGUAGE_MODELS):
            self.language_model(kwargs, output.last_hidden_state)

    def language_model(self, kwargs, hidden):
        rows, length = hidden.shape[:2]
        if kwargs.get("inputs_embeds") is None:
            tokens = kwargs["input_ids"].ravel().tolist()
        else:
            tokens = [self.meanings.get(key) for key in _keys(kwargs["inputs_embeds"])]
        for features in kwargs.get("deepstack_visual_embeds") or []:  # added to the same tokens, in later layers
            if len(places := kwargs["visual_pos_masks"].reshape(rows * length, -1)[:, 0].nonzero().ravel().tolist()):
                assert [self.meanings.get(key) for key in _keys(features)] == [tokens[at] for at in places]
        mask, number = kwargs.get("attention_mask"), next(self.passes)
        is_flat = torch.is_tensor(mask) and mask.dim() == 2
        real = (mask[:, -length:] > 0).numpy() if is_flat else np.ones((rows, length), bool)
        places, positions = np.arange(rows * length).reshape(rows, length), self.positions.expand(3, rows, length)
        if shared := kwargs.get("trainfeed_attention"):
            places, real = _sequences_of(shared.batch.segments)
        by_row = [[tokens[at] if at >= 0 else 0 for at in row] for row in places]
        self.note(
            {"pass": number, "tokens": by_row, "positions": positions.flatten(1).numpy()[:, places], "real": real}
        )

        def note_loss(gradient):
            self.note({"pass": number, "loss": gradient.any(dim=-1).ravel().numpy()[places] & (places >= 0)})

        if hidden.requires_grad:
            hidden.register_hook(note_loss)


def _sequences_of(segments):
    """Return where each sequence's tokens are in a shared pass, padded with -1, and which of them are real."""
    sequences, ends = {}, itertools.accumulate(map(len, segments))
    for segment, end in zip(segments, ends, strict=True):
        for number in segment.sequences:
            sequences.setdefault(number, []).extend(range(end - len(segment), end))
    width = max(map(len, sequences.values()))
    places = np.array([own + [-1] * (width - len(own)) for _, own in sorted(sequences.items())])
    return places, places >= 0


def install(note):
    from transformers import LlavaOnevisionModel

    readback, pool = _Readback(note), LlavaOnevisionModel.apply_pooling
    torch.nn.modules.module.register_module_forward_hook(readback, with_kwargs=True)

    @functools.wraps(pool)
    def pool_and_learn(model, features):
        readback.learn(pooled := pool(model, features), readback.seen)
        return pooled

    LlavaOnevisionModel.apply_pooling = pool_and_learn
