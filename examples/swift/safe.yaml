# For a first run on new data or a new machine. The commented lines are those that differ from fast.yaml.
# Run in examples/: swift sft swift/safe.yaml --custom_register_path "$(trainfeed swift-plugin)"
ENV:
  ROOT_IMAGE_DIR: data
  FPS_MAX_FRAMES: 64
  VIDEO_MAX_TOKEN_NUM: 144
  TRAINFEED_VIDEO_SAMPLING: exact  # the frames that the framework's own rule picks
  TRAINFEED_MAX_BAD_ROWS: 0  # stop at the first unusable row
  TRAINFEED_SAVE_EVERY_EPOCHS: 0.5  # a crash costs half an epoch at most
per_device_train_batch_size: 1  # the longest video has a GPU to itself
gradient_accumulation_steps: 8  # 8 samples a step on each GPU
gradient_checkpointing: true  # least memory
attn_impl: sdpa  # needs no extra package
load_from_cache_file: false  # the rows are read again from the files as they are now

model: Qwen/Qwen3-VL-8B-Instruct
tuner_type: lora
lora_rank: 8
target_modules: all-linear
freeze_vit: true
torch_dtype: bfloat16

dataset: data/my_videos.jsonl
max_length: 8192
dataset_num_proc: 8

output_dir: output/qwen3-vl-8b-safe
num_train_epochs: 3
learning_rate: 1.0e-4
warmup_ratio: 0.05
logging_steps: 5
save_strategy: epoch
report_to: tensorboard
