"""Gives each framework's own words for the settings that the findings advise."""

_TRAINER = {
    "workers": "dataloader_num_workers: {}",
    "prefetch": "dataloader_prefetch_factor: {}",
    "fast": 'video_sampling="fast" in attach()',
    "cache": "video_cache_dir=FOLDER in attach()",
    "linear_patch_embedding": "linear_patch_embedding=True in attach()",
    "balance_steps": "balance_steps=True in attach()",
    "group_by_video": "group_by_video={} in attach()",
    "packing": "pack the rows, or batch them by length",
    "batch": "raise per_device_train_batch_size and lower gradient_accumulation_steps by the same factor",
    "smaller_batch": "per_device_train_batch_size: {} and gradient_accumulation_steps: {}",
    "recomputation": "gradient_checkpointing: false",
    "full_recomputation": "gradient_checkpointing: true",
    "attention": "attn_implementation: flash_attention_2 (or sdpa)",
    "saves": "raise save_steps, or set save_only_model: true",
    "evaluations": "raise eval_steps, or use a smaller evaluation set",
    "map": "raise num_proc in the dataset's map, and keep its cache",
    "frames": "fewer or smaller frames",
}
_SWIFT = {
    **_TRAINER,
    "fast": "TRAINFEED_VIDEO_SAMPLING=fast",
    "cache": "TRAINFEED_VIDEO_CACHE_DIR=FOLDER",
    "linear_patch_embedding": "TRAINFEED_LINEAR_PATCH_EMBEDDING=true",
    "balance_steps": "TRAINFEED_BALANCE_STEPS=true",
    "group_by_video": "TRAINFEED_GROUP_BY_VIDEO={}",
    "fit_videos": "TRAINFEED_FIT_VIDEOS=true",
    "length": "max_length",
    "packing": "set packing: true",
    "attention": "attn_impl: flash_attn (or sdpa)",
    "map": "raise dataset_num_proc, set load_from_cache_file: true, and run `trainfeed prepare CONFIG` first",
    "frames": "a lower FPS_MAX_FRAMES or VIDEO_MAX_TOKEN_NUM",
}
OPTIONS = {
    "transformers": _TRAINER,
    "LLaMA-Factory": {
        **_TRAINER,
        "fast": "trainfeed: {{video_sampling: fast}}",
        "cache": "trainfeed: {{video_cache_dir: FOLDER}}",
        "linear_patch_embedding": "trainfeed: {{linear_patch_embedding: true}}",
        "balance_steps": "trainfeed: {{balance_steps: true}}",
        "group_by_video": "trainfeed: {{group_by_video: {}}}",
        "fit_videos": "trainfeed: {{fit_videos: true}}",
        "length": "cutoff_len",
        "packing": "set neat_packing: true",
        "recomputation": "disable_gradient_checkpointing: true",
        "full_recomputation": "disable_gradient_checkpointing: false",
        "attention": "flash_attn: fa2 (or sdpa)",
        "map": "raise preprocessing_num_workers, set overwrite_cache: false, and run `trainfeed prepare CONFIG` first",
        "frames": "a lower video_maxlen or video_max_pixels",
    },
    "ms-swift": _SWIFT,
    "Megatron-SWIFT": {
        **_SWIFT,
        "batch": "raise micro_batch_size and keep global_batch_size",
        "smaller_batch": "micro_batch_size: {}, and keep global_batch_size",
        "recomputation": "recompute_granularity: selective",
        "full_recomputation": "recompute_granularity: full, recompute_method: uniform and recompute_num_layers: 1",
        "attention": "attention_backend: flash",
        "saves": "raise save_steps, or set no_save_optim: true",
    },
}
WITH_CONFIG = OPTIONS.keys() - {"transformers"}


def advice_for(framework: str, option: str, *values: object) -> str:
    """Return the advice for `option` in the framework's words, with `values` filled in."""
    return OPTIONS.get(framework, _TRAINER)[option].format(*values)


def advise_fitting(framework: str) -> str:
    """Return the advice to set `fit_videos`, for the message about a row that is too long."""
    return f"With fit_videos it would get fewer frames instead: set {advice_for(framework, 'fit_videos')}"
