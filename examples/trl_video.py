"""Fine-tune a Qwen3-VL on video with TRL's SFTTrainer, with trainfeed attached.

Usage: python trl_video.py MODEL ROWS.jsonl OUTPUT_DIR
A row is {"messages": [a user's turn, an assistant's turn], "videos": [a path]}.
"""

import sys

import torch
from datasets import load_dataset
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

import trainfeed

model_name, rows, output_dir = sys.argv[1:]
processor = AutoProcessor.from_pretrained(model_name)


def collate(samples):
    texts = []
    for sample in samples:
        question, answer = sample["messages"]
        parts = [{"type": "video"}, {"type": "text", "text": question["content"].replace("<video>", "")}]
        texts.append(processor.apply_chat_template([{"role": "user", "content": parts}, answer], tokenize=False))
    # The processor is given paths, so it reads them through transformers' decoders, which trainfeed serves.
    videos = [sample["videos"][0] for sample in samples]
    batch = processor(text=texts, videos=videos, num_frames=8, fps=None, padding=True, return_tensors="pt")
    ignored = (batch["attention_mask"] == 0) | (batch["input_ids"] == processor.video_token_id)
    batch["labels"] = batch["input_ids"].masked_fill(ignored, -100)
    return batch


trainer = SFTTrainer(
    AutoModelForImageTextToText.from_pretrained(model_name),
    SFTConfig(
        output_dir,
        num_train_epochs=2,
        per_device_train_batch_size=1,
        save_strategy="no",
        logging_steps=1,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        remove_unused_columns=False,
        dataset_kwargs={"skip_prepare_dataset": True},
        report_to="none",
    ),
    data_collator=collate,
    train_dataset=load_dataset("json", data_files=rows, split="train"),
    processing_class=processor,
)
trainfeed.attach(trainer, save_every_epochs=1, tune_loader=True)
trainer.train()
