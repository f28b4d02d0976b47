# The last step of docs/tutorial.md. Run: llamafactory-cli train predict_llamafactory.yaml
trainfeed: true  # the archives, the rate and the sizes come from the adapter

model_name_or_path: Qwen/Qwen3-VL-2B-Instruct
adapter_name_or_path: output
template: qwen3_vl_nothink
stage: sft
do_predict: true
predict_with_generate: true
bf16: true

dataset_dir: data
eval_dataset: val
max_new_tokens: 32
do_sample: false

output_dir: predictions
per_device_eval_batch_size: 1
report_to: none
