# The config of docs/tutorial.md. Run: llamafactory-cli train llamafactory.yaml
trainfeed:
  video_archives: download/*/*.tar.gz

model_name_or_path: Qwen/Qwen3-VL-2B-Instruct
template: qwen3_vl_nothink
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 8
lora_target: all
bf16: true

dataset_dir: data
dataset: train
eval_dataset: val
cutoff_len: 8192
video_fps: 2.0
video_maxlen: 16
video_max_pixels: 147456

output_dir: output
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
