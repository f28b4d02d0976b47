"""A trainer whose batches do not fit on any device."""

import torch
import transformers

import trainfeed


class Greedy(torch.nn.Module):
    """A batch of several samples asks its device for more than any has."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, input_ids, labels):
        torch.empty(2**50 if len(input_ids) > 1 else 1, device=self.weight.device)
        return {"loss": self.weight.sum()}


def greedy_trainer(device, folder, **arguments):
    rows = [{"input_ids": [number] * 3, "labels": [number] * 3} for number in range(2)]
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        use_cpu=device == "cpu",
        report_to="none",
        save_strategy="no",
        **arguments,
    )
    trainer = transformers.Trainer(Greedy(), args, train_dataset=rows)
    trainfeed.attach(trainer)
    return trainer
