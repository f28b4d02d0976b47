# Once a safe run has worked. Run `trainfeed prepare llamafactory/fast.yaml` in examples/ first.
# The commented lines are those that differ from safe.yaml.
trainfeed:
  video_sampling: fast  # key frames where it can; the prompt gets their true times
  video_cache_dir: frame_cache  # each video is decoded once, not once an epoch
  video_cache_gb: 200  # `trainfeed prepare` says how much is needed
per_device_train_batch_size: 2  # better GPU utilization, if the report shows spare memory
gradient_accumulation_steps: 4  # still 8 samples a step on each GPU
disable_gradient_checkpointing: true  # faster, but needs more memory
flash_attn: fa2  # needs the flash-attn package
overwrite_cache: false  # a restart reuses the tokenized dataset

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

output_dir: saves/qwen3-vl-8b-fast
num_train_epochs: 3
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
logging_steps: 5
save_strategy: epoch
report_to: tensorboard
