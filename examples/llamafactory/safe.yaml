# For a first run on new data or a new machine. The commented lines are those that differ from fast.yaml.
trainfeed:
  video_sampling: exact  # the frames that the framework's own rule picks
  max_bad_rows: 0  # stop at the first unusable row
  save_every_epochs: 0.5  # a crash costs half an epoch at most
per_device_train_batch_size: 1  # the longest video has a GPU to itself
gradient_accumulation_steps: 8  # 8 samples a step on each GPU
disable_gradient_checkpointing: false  # least memory
flash_attn: sdpa  # needs no extra package
overwrite_cache: true  # tokens are counted again from the files as they are now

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

output_dir: saves/qwen3-vl-8b-safe
num_train_epochs: 3
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
logging_steps: 5
save_strategy: epoch
report_to: tensorboard
