"""Measure how far `fast` sampling and the `jpeg` cache move a real model's answers from those with `exact`.

The model first answers each question from the exact frames. Each other way of reading is then scored on that text.
"""

import argparse
import contextlib
import hashlib
import statistics
import sys
import tempfile
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, logging

from trainfeed.reading import recording
from trainfeed.reading.session import ReadingSession
from trainfeed.settings import Settings

QUESTIONS = ("Describe this video in detail.", "What moves in this video, and how?", "What happens at the end?")
SHIFTED, OTHER = "`exact`, shifted by one frame", "Another video"


@dataclass
class Seen:
    """The model's inputs and vision features for one video."""

    prompts: list  # the token ids, for each question
    features: torch.Tensor
    times: np.ndarray


@dataclass
class Score:
    loss: float
    kl: float
    same_top: float


class Model:
    def __init__(self, name, frames):
        self.processor = AutoProcessor.from_pretrained(name)
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).eval()
        self.frames = frames
        self._features = {}  # by pixels: the vision tower takes most of the time

    def see(self, video, settings):
        """Read a video and compute its features. With None for `settings`, transformers reads the video itself."""
        prompts = []
        with contextlib.ExitStack() as stack:
            if settings is not None:
                stack.callback(ReadingSession(Settings.load(settings, {})).open().close)
            record = stack.enter_context(recording.record())
            for text in QUESTIONS:
                question = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": text}]}
                batch = self.processor(
                    text=[self.processor.apply_chat_template([question], add_generation_prompt=True, tokenize=False)],
                    videos=[[video]],
                    do_sample_frames=True,
                    num_frames=self.frames,
                    fps=self.frames,  # so that a short video has as many frames as the others
                    return_metadata=True,
                    return_tensors="pt",
                )
                prompts.append(batch["input_ids"])
        assert bool(record.reads) == (settings is not None), "The wrong reader ran."
        key = hashlib.sha256(batch["pixel_values"].numpy().tobytes()).digest()
        if key not in self._features:
            found = self.model.model.get_image_features(batch["pixel_values"], batch["pixel_attention_mask"])
            self._features[key] = found.pooler_output
        return Seen(prompts, self._features[key], np.array(batch["video_metadata"][0].timestamps))

    def see_shifted(self, video):
        sampler = type(self.processor.video_processor)
        stock = sampler.sample_frames

        def shifted(processor, metadata, **kwargs):
            frames = stock(processor, metadata, **kwargs)
            return np.where(frames + 1 < metadata.total_num_frames, frames + 1, frames - 1)

        with mock.patch.object(sampler, "sample_frames", shifted):
            return self.see(video, {})

    def answer(self, prompt, features):
        ids = self.model.generate(prompt, image_hidden_states=features, do_sample=False, max_new_tokens=40)
        return ids[:, prompt.shape[1] :]

    def log_probabilities(self, prompt, features, answer):
        ids = torch.cat([prompt, answer], dim=1)
        logits = self.model(ids, image_hidden_states=features, logits_to_keep=answer.shape[1] + 1).logits
        return logits[0, :-1].log_softmax(-1)


def score(ours, exact, answer):
    return Score(
        loss=torch.nn.functional.nll_loss(ours, answer[0]).item(),
        kl=torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True).item(),
        same_top=(ours.argmax(-1) == exact.argmax(-1)).float().mean().item(),
    )


def compare(model, video, exact, other, cache):
    """Return, for each way of reading, its score on each question and the mean seconds by which its frames moved."""
    ways = {
        "`exact`": exact,
        "Stock": model.see(video, None),
        "`jpeg` cache": model.see(video, {"video_cache_dir": cache, "video_cache_format": "jpeg"}),
        SHIFTED: model.see_shifted(video),
        "`fast`": model.see(video, {"video_sampling": "fast"}),
        OTHER: Seen(exact.prompts, other.features, exact.times),
    }
    scores = {name: [] for name in ways}
    for number, prompt in enumerate(exact.prompts):
        answer = model.answer(prompt, exact.features)
        print(f"{video}: {model.processor.decode(answer[0])!r}", file=sys.stderr)
        found = {name: model.log_probabilities(s.prompts[number], s.features, answer) for name, s in ways.items()}
        for name in ways:
            scores[name].append(score(found[name], found["`exact`"], answer))
    return {name: (scores[name], np.abs(seen.times - exact.times).mean()) for name, seen in ways.items()}


def print_table(results):
    print("| Frames from | Moved by | Loss | KL from `exact`: mean | Median | Worst | Same top token |")
    print("|---|---|---|---|---|---|---|")
    for name in results[0]:
        scores = [one for result in results for one in result[name][0]]
        moved = "" if name == OTHER else f"{statistics.mean(result[name][1] for result in results):.2f} s"
        kls = [one.kl for one in scores]
        print(
            f"| {name} | {moved} | {statistics.mean(one.loss for one in scores):.4f} | {statistics.mean(kls):.4f} | "
            f"{statistics.median(kls):.4f} | {max(kls):.4f} | {statistics.mean(one.same_top for one in scores):.1%} |"
        )


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", help="at least two, of different scenes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--frames", type=int, default=6)
    options = parser.parse_args()
    if len(options.videos) < 2:
        parser.error("give at least two videos")

    logging.set_verbosity_error()
    model = Model(options.model, options.frames)
    exact = [model.see(video, {}) for video in options.videos]
    results = []
    with tempfile.TemporaryDirectory() as cache:
        for number, video in enumerate(options.videos):
            results.append(compare(model, video, exact[number], exact[number - 1], cache))
            kls = {name: round(statistics.mean(s.kl for s in scores), 4) for name, (scores, _) in results[-1].items()}
            print(f"{video}: {kls}", file=sys.stderr)
    print_table(results)


if __name__ == "__main__":
    main()
