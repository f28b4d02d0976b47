# LoRA on video with Qwen3-VL-8B.
# Run in examples/: swift sft swift/qwen3vl_lora.yaml --custom_register_path "$(trainfeed swift-plugin)"
ENV:
  ROOT_IMAGE_DIR: data
  FPS_MAX_FRAMES: 64
  VIDEO_MAX_TOKEN_NUM: 144

model: Qwen/Qwen3-VL-8B-Instruct
tuner_type: lora
lora_rank: 8
target_modules: all-linear
freeze_vit: true
torch_dtype: bfloat16

dataset: data/my_videos.jsonl
max_length: 8192
dataset_num_proc: 8

output_dir: output/qwen3-vl-8b-lora
num_train_epochs: 3
learning_rate: 1.0e-4
warmup_ratio: 0.05
logging_steps: 5
save_strategy: epoch
report_to: tensorboard
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
