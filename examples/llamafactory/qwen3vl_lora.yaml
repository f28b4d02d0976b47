# LoRA on video with Qwen3-VL-8B. Run in examples/: llamafactory-cli train llamafactory/qwen3vl_lora.yaml
trainfeed: true

model_name_or_path: Qwen/Qwen3-VL-8B-Instruct
template: qwen3_vl_nothink
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 8
lora_target: all
bf16: true

dataset_dir: data  # its dataset_info.json lists your files
dataset: my_videos
cutoff_len: 8192
video_fps: 2.0
video_maxlen: 64
video_max_pixels: 147456
preprocessing_num_workers: 8

output_dir: saves/qwen3-vl-8b-lora
num_train_epochs: 3
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
logging_steps: 5
save_strategy: epoch
report_to: tensorboard
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
