# The last step of docs/tutorial.md. Run: swift infer predict_swift.yaml
adapters: output/checkpoint-4  # the plugin, the archives, the rate and the sizes come from here
use_hf: true
val_dataset: data/val.jsonl
max_new_tokens: 32
temperature: 0
result_path: predictions/generated_predictions.jsonl
