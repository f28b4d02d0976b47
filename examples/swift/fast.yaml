# Once a safe run has worked. Run `trainfeed prepare swift/fast.yaml` first.
# The commented lines are those that differ from safe.yaml.
# Run in examples/: swift sft swift/fast.yaml --custom_register_path "$(trainfeed swift-plugin)"
ENV:
  ROOT_IMAGE_DIR: data
  FPS_MAX_FRAMES: 64
  VIDEO_MAX_TOKEN_NUM: 144
  TRAINFEED_VIDEO_SAMPLING: fast  # key frames where it can; the prompt gets their true times
  TRAINFEED_VIDEO_CACHE_DIR: frame_cache  # each video is decoded once, not once an epoch
  TRAINFEED_VIDEO_CACHE_GB: 200  # `trainfeed prepare` says how much is needed
per_device_train_batch_size: 2  # better GPU utilization, if the report shows spare memory
gradient_accumulation_steps: 4  # still 8 samples a step on each GPU
gradient_checkpointing: false  # faster, but needs more memory
attn_impl: flash_attn  # needs the flash-attn package
load_from_cache_file: true  # a restart reuses the mapped dataset

model: Qwen/Qwen3-VL-8B-Instruct
tuner_type: lora
lora_rank: 8
target_modules: all-linear
freeze_vit: true
torch_dtype: bfloat16

dataset: data/my_videos.jsonl
max_length: 8192
dataset_num_proc: 8

output_dir: output/qwen3-vl-8b-fast
num_train_epochs: 3
learning_rate: 1.0e-4
warmup_ratio: 0.05
logging_steps: 5
save_strategy: epoch
report_to: tensorboard
