# The config of docs/tutorial.md. Run: swift sft swift.yaml --custom_register_path "$(trainfeed swift-plugin)"
ENV:
  TRAINFEED_VIDEO_ARCHIVES: download/*/*.tar.gz
  FPS_MAX_FRAMES: 16
  VIDEO_MAX_TOKEN_NUM: 144

model: Qwen/Qwen3-VL-2B-Instruct
use_hf: true
tuner_type: lora
lora_rank: 8
target_modules: all-linear
freeze_vit: true
torch_dtype: bfloat16

dataset: data/train.jsonl
val_dataset: data/val.jsonl
max_length: 8192

output_dir: output
add_version: false
num_train_epochs: 2
per_device_train_batch_size: 1
per_device_eval_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1.0e-4
logging_steps: 1
eval_on_start: true
eval_strategy: epoch
save_strategy: epoch
report_to: none
