"""Finds the parts of a model, and says for which models `share_prefix` and `label_logits` are known to be exact."""

from dataclasses import dataclass

from torch.nn import Module
from transformers import PreTrainedModel

from trainfeed.prefix.attention import is_flash
from trainfeed.prefix.shared_batch import MediaTokens
from trainfeed.runtime import packages

_SHARING = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
# Their loss reads only the logits and the labels. That of some other families also reads the attention mask.
_PLAIN_LOSS = (
    *_SHARING,
    *("qwen3_vl_moe", "qwen3_5_moe", "glm4v", "internvl", "qwen2", "qwen3", "qwen3_moe", "llama", "mistral"),
)
_BY_TOKEN_ADAPTERS = ("LORA", "ADALORA", "OFT")  # others may add tokens, or treat a sequence as a whole


@dataclass(frozen=True)
class ModelParts:
    """The modules of a language model that our hooks attach to."""

    outer: Module  # what the trainer calls: the model, or its wrapper for adapters or for a value head
    with_head: PreTrainedModel

    @classmethod
    def of(cls, model: Module) -> "ModelParts | None":
        """Return the parts of a model that no engine wraps, or None if it is not one of transformers."""
        found = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
        return None if found is None else cls(model, found)

    @property
    def base(self) -> Module:
        """The model without its head. In a multimodal one, it puts the pictures among the tokens."""
        return self.with_head.model

    @property
    def decoder(self) -> Module:
        """The stack of text layers."""
        return getattr(self.base, "language_model", self.base)

    @property
    def attention(self) -> str:
        """The name of the decoder's attention function."""
        return str(self.decoder.config._attn_implementation)

    @property
    def media_tokens(self) -> MediaTokens:
        config = self.with_head.config
        return MediaTokens(config.image_token_id, config.video_token_id, config.vision_config.spatial_merge_size)

    @property
    def has_value_head(self) -> bool:
        """Whether it is LLaMA-Factory's reward model, which reads the last layer's states and no logits."""
        return hasattr(self.outer, "v_head")

    @property
    def collects_states_outside(self) -> bool:
        """Whether the layers' states are collected outside the decoder, where we could not expand them."""
        return self.with_head.config.model_type == "qwen3_vl" and packages.release("transformers") < (5, 6)

    def why_no_label_logits(self) -> str | None:
        """Return why this model must compute all its logits, or None."""
        kind, model_type = _own_class(self.with_head), self.with_head.config.model_type
        has_parts = hasattr(self.with_head, "model") and hasattr(self.with_head, "lm_head")
        if model_type not in _PLAIN_LOSS or not has_parts or not kind.__module__.startswith("transformers.models."):
            return f"it is not known to be exact for {kind.__name__}"
        for module in self.outer.modules():
            if type(module).__name__ == "SwiftModel":
                return "it is not known to be exact for ms-swift's own tuners"
            for config in vars(module).get("peft_config", {}).values():
                name = getattr(config.peft_type, "value", config.peft_type)
                if name not in _BY_TOKEN_ADAPTERS or getattr(config, "alora_invocation_tokens", None):
                    return f"it is not known to be exact for this {name} adapter"
        return None

    def why_no_sharing(self) -> str | None:
        """Return why this model must compute each sequence by itself, or None."""
        if self.with_head.config.model_type not in _SHARING:
            return f"it is not known to be exact for {_own_class(self.with_head).__name__}"
        if why := self.why_no_label_logits():
            return why
        if packages.release("transformers") < (4, 57):
            return "it needs transformers 4.57 or later"
        if self.has_value_head and self.collects_states_outside:
            return "this reward model needs transformers 5.6 or later for it"
        if self.attention not in ("eager", "sdpa") and not is_flash(self.attention):
            return f"it is not known to be exact for {self.attention}"
        if "sliding_attention" in (getattr(self.decoder.config, "layer_types", None) or ()):
            return "the model has sliding-window attention"
        if getattr(self.decoder.rotary_emb, "rope_type", None) in ("dynamic", "longrope"):
            return "the model scales its positions by a batch's length"
        return None


def _own_class(model: Module) -> type:
    """Return a model's class. FSDP2 replaces it with a subclass."""
    return next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch.distributed."))
