"""Fine-tune SmolVLM2-256M on your videos with a plain Trainer, with trainfeed attached. It also runs on a CPU.

    pip install num2words    # for the model's processor
    python smolvlm_video.py ROWS.jsonl OUTPUT_DIR

A row is {"video": a path, "question": text, "answer": text}.
"""

import argparse

import torch
from datasets import load_dataset
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

import trainfeed

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("rows")
parser.add_argument("output_dir")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
parser.add_argument("--frames", type=int, default=8, help="at most this many from a video, at one a second")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--stock", action="store_true", help="leave trainfeed off, to compare")
options = parser.parse_args()

processor = AutoProcessor.from_pretrained(options.model)
model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
model.model.vision_model.requires_grad_(False)


def collate(rows):
    [row] = rows  # the processor gives all videos of a batch the frame count of the longest
    question = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": row["question"]}]}
    prompt = processor.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
    answer = f" {row['answer']}{processor.end_of_utterance_token}"
    # The processor is given a path, so it reads it through transformers' decoders, which trainfeed serves.
    batch = processor(
        text=[prompt + answer],
        videos=[[row["video"]]],
        do_sample_frames=True,
        num_frames=options.frames,
        return_tensors="pt",
    )
    answer_length = len(processor.tokenizer.encode(answer, add_special_tokens=False))
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, :-answer_length] = -100
    return batch


trainer = Trainer(
    model,
    TrainingArguments(
        options.output_dir,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=1,
        learning_rate=5e-5,
        save_strategy="no",
        save_only_model=True,
        logging_steps=1,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        remove_unused_columns=False,
        report_to="none",
    ),
    data_collator=collate,
    train_dataset=load_dataset("json", data_files=options.rows, split="train"),
    processing_class=processor,
)
if not options.stock:
    trainfeed.attach(trainer, save_every_epochs=1)
trainer.train()
trainer.save_state()
