"""Makes a model run a shared batch, and return only the states that need logits. No weight or config changes.

outer model     Take the positions that need logits out of the inputs.
  base model    Replace the inputs with the shared sequence.
    decoder     Pass its attention on to the layers. Afterwards, give the states the shape that the caller expects.
      layers    Attend within each sequence. Linear attention has no mask, so it gets each sequence in full.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.nn import Module

from trainfeed.loader.fillers import IGNORED
from trainfeed.prefix import attention, label_logits
from trainfeed.prefix.attention import SharedAttention
from trainfeed.prefix.models import ModelParts
from trainfeed.prefix.shared_batch import Inputs, SharedBatch, has_several_sequences, without_layout
from trainfeed.reading.uint8 import with_floats
from trainfeed.runtime import packages
from trainfeed.runtime.patching import ModuleHook, Original, Patches

Call = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of a module's forward pass
_NOT_SHARED_WITH = ("past_key_values", "cache_position", "inputs_embeds")


class ModelHooks:
    """The hooks on one model, and the state of the forward pass that it is in."""

    _by_model: ClassVar["weakref.WeakValueDictionary[int, ModelHooks]"] = weakref.WeakValueDictionary()

    def __init__(self, parts: ModelParts, on_pass: Callable[[SharedBatch | None], None], checks_labels: bool) -> None:
        """`on_pass` is told what each pass shares. With `checks_labels`, the collator may leave labels on padding."""
        self.parts, self._on_pass, self._checks_labels = parts, on_pass, checks_labels
        self.can_share = False  # whether the hooks for it are there
        self.shares = False  # true once the model has passed its check
        self.attention_class = SharedAttention
        self._kept: torch.Tensor | None = None  # the positions that need logits
        self._reads_padding = False  # whether the loss does
        self._embedded: tuple[SharedBatch, dict[str, Any]] | None = None  # by `embed_shared`, with its inputs
        self._attention: SharedAttention | None = None
        self._in_layer: SharedAttention | None = None  # gradient checkpointing runs a layer again, after the pass

    def install(self, patches: Patches, can_share: bool) -> None:
        """Add the hooks. They last as long as `patches`."""

        def hook(module: Module, before: Callable[..., Call | None], after: Callable[..., object]) -> None:
            patches.on_undo(module.register_forward_pre_hook(ModuleHook(before), with_kwargs=True, prepend=True).remove)
            patches.on_undo(module.register_forward_hook(ModuleHook(after), always_call=True, prepend=True).remove)

        self.can_share, decoder = can_share, self.parts.decoder
        hook(self.parts.outer, self._before_model, self._after_model)
        hook(decoder, self._before_decoder, self._after_decoder)
        if not can_share:
            return
        patches.register(self._by_model, id(self.parts.outer), self)  # type: ignore[arg-type]
        hook(self.parts.base, self._before_base, lambda *_: setattr(self, "_attention", None))
        for layer in decoder.layers:
            if hasattr(layer, "linear_attn"):
                hook(layer, self._before_layer, lambda *_: setattr(self, "_in_layer", None))
                hook(layer.linear_attn, self._before_linear_attention, self._after_linear_attention)
        if self.parts.attention == "eager":
            modeling = sys.modules[type(decoder.rotary_emb).__module__]
            patches.wrap(modeling, "eager_attention_forward", attention.attend)
        else:
            functions = packages.module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS
            attend = functools.partial(attention.attend, functions[self.parts.attention])
            patches.register(functions._local_mapping, self.parts.attention, attend)

    @classmethod
    def embed_shared(cls, original: Original, template: Any, /, model: Module, inputs: dict[str, Any]) -> Any:
        """Wrap a function that makes the input embeddings before the model runs, to embed each picture once."""
        hooks = cls._by_model.get(id(model))
        if hooks is None or not template.is_training:
            return original(template, model, inputs)
        if (found := hooks._share(inputs)) is None:
            return original(template, model, with_floats(inputs))
        batch, compact = found
        embeddings = original(template, model, compact)["inputs_embeds"]
        kept: dict[str, Any] = {
            name: compact[name] for name in ("position_ids", "mm_token_type_ids") if name in compact
        }
        hooks._embedded = batch, {**kept, "inputs_embeds": embeddings}
        # The heads read only its shape, and `_before_base` replaces it.
        return {"inputs_embeds": embeddings.new_full((), torch.nan).expand(*batch.shape, embeddings.shape[-1])}

    def _before_model(self, _: Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> Call:
        inputs = dict(inputs)
        if kept := inputs.pop(label_logits.KEY, None):
            self._kept = kept.positions
            inputs.update(kept.inputs)
        elif self.shares and self._checks_labels and has_several_sequences(inputs):
            labels, mask = inputs.get("labels"), inputs.get("attention_mask")
            if labels is not None and mask is not None and labels.shape == mask.shape:
                self._reads_padding = bool(((labels[:, 1:] != IGNORED) & (mask[:, :-1] == 0)).any())
        return args, inputs

    def _after_model(self, *_: object) -> None:
        self._kept, self._embedded, self._reads_padding = None, None, False

    def _share(self, inputs: Inputs) -> tuple[SharedBatch, dict[str, Any]] | None:
        """Return the shared batch and its inputs, or None if this pass must run as it is."""
        if not self.shares or self._reads_padding or not has_several_sequences(inputs):
            return None
        if any(inputs.get(name) is not None for name in _NOT_SHARED_WITH):  # such as the passes of `generate`
            return None
        wants_states = inputs.get("output_hidden_states") or self.parts.with_head.config.output_hidden_states
        if inputs.get("use_cache") or inputs.get("output_attentions"):
            return None
        if wants_states and self.parts.collects_states_outside:
            return None
        if inputs.get("position_ids") is None:
            if (positions := self._positions(inputs)) is None:
                return None
            inputs = {**inputs, "position_ids": positions}
        batch = SharedBatch.find(inputs, self.parts.media_tokens, attention.is_flash(self.parts.attention))
        return None if batch is None else (batch, batch.compact(inputs))

    def _positions(self, inputs: Inputs) -> torch.Tensor | None:
        """Return the positions that the model would work out for a batch with pictures, and keep its offsets too."""
        base = self.parts.base
        if len(inputs["input_ids"]) == 1 or all(inputs.get(f"{kind}_grid_thw") is None for kind in ("image", "video")):
            return None
        compute = getattr(base, "compute_3d_position_ids", base.get_rope_index)  # the first is from transformers 5
        given = {name: inputs.get(name) for name in inspect.signature(compute).parameters if name != "kwargs"}
        found = compute(**given)
        if isinstance(found, tuple):
            found, base.rope_deltas = found
        return found

    def _before_base(self, _: Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> Call:
        if self._embedded:
            batch, compact = self._embedded[0], {**without_layout(inputs), **self._embedded[1]}
        elif not args and (found := self._share(inputs)):
            batch, compact = found
        else:
            self._on_pass(None)
            return args, with_floats(inputs)
        self._on_pass(batch)
        self._attention = self.attention_class(batch, self.parts.attention)
        return args, compact

    def _before_decoder(self, _: Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> Call | None:
        if self._attention is None:
            return None
        # transformers passes a mask of 4 dimensions on as it is. This one fails in any kernel that we have not wrapped.
        no_mask = inputs["inputs_embeds"].new_empty(1, 1, 0, 0)
        return args, {**inputs, "attention_mask": no_mask, "use_cache": False, attention.KEY: self._attention}

    def _after_decoder(self, _: Module, __: object, output: Any) -> Any:
        if output is None or (self._attention is None and self._kept is None):  # None after an error
            return output
        states = output.last_hidden_state
        if self._attention is None:
            rows = torch.arange(len(states), device=states.device)[:, None]
            output.last_hidden_state = states[rows, self._kept.to(states.device)]  # type: ignore[union-attr]
            return output
        batch = self._attention.batch
        output.last_hidden_state = batch.expand(states, self._kept)
        if layers := output.hidden_states:
            output.hidden_states = tuple(map(batch.expand, layers[-1:] if self.parts.has_value_head else layers))
        return output

    def _before_layer(self, _: Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> None:
        self._in_layer = inputs.get(attention.KEY)

    def _before_linear_attention(self, _: Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> Call | None:
        if self._in_layer is None:
            return None
        # The rows are padded on the right, where the padding cannot reach a real token, so they need no mask.
        rest = {name: value for name, value in inputs.items() if name not in (attention.KEY, "position_ids")}
        return args, {
            **rest,
            "hidden_states": self._in_layer.batch.to_rows(rest["hidden_states"]),
            "attention_mask": None,
        }

    def _after_linear_attention(self, _: Module, __: object, rows: torch.Tensor | None) -> torch.Tensor | None:
        return rows if rows is None or self._in_layer is None else self._in_layer.batch.from_rows(rows)
