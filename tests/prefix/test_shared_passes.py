"""A shared pass gives the states and the gradient of each row computed alone, for every family and kernel."""

import random
from contextlib import contextmanager

import pytest
import torch
import transformers
from support.lab import TRANSFORMERS

from trainfeed.prefix import label_logits, self_check
from trainfeed.prefix.model_hooks import ModelHooks
from trainfeed.prefix.models import ModelParts
from trainfeed.runtime.patching import Patches

pytestmark = [pytest.mark.contract, pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="it needs transformers 4.57")]
pytestmark.append(pytest.mark.slow("swift"))  # it has the same transformers as the llamafactory stack

FAMILIES = ["qwen2vl", "qwen25vl", "qwen3vl", "qwen35"]
FLASH = "flash_attention_2"


def flash(q, k, v, causal, softmax_scale=None, dropout_p=0.0):
    """Do what flash attention documents: a causal mask is aligned at the bottom right."""
    q, k, v = (one.transpose(1, 2) for one in (q, k, v))
    mask = torch.ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool() if causal else None
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, mask, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def flash_of_packs(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=None, max_seqlen_k=None, **options):
    parts = [one.tensor_split(ends[1:-1].tolist()) for one, ends in zip((q, k, v), (cu_seqlens_q, *[cu_seqlens_k] * 2))]  # noqa: B905
    return torch.cat([flash(*(one[None] for one in row), **options)[0] for row in zip(*parts, strict=True)])


def use_flash(monkeypatch, network):
    """Put a kernel for the CPU under transformers' own code for flash attention."""
    from transformers import modeling_flash_attention_utils as utils
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def options(is_causal, softmax_scale=None, **_):
        return {"causal": is_causal, "softmax_scale": softmax_scale}

    kernels = [flash, flash_of_packs, *[None] * (TRANSFORMERS >= (5, 6)), utils._pad_input, utils._unpad_input]
    parsers = (options, None) if TRANSFORMERS > (5, 8) else options
    monkeypatch.setattr(utils, "lazy_import_flash_attention", lambda *_, **__: (kernels, parsers))
    if TRANSFORMERS == (5, 6):  # it fails on any model that has no attention sinks
        stock = ALL_ATTENTION_FUNCTIONS[FLASH]
        with_sinks = lambda *args, **kwargs: stock(*args, s_aux=torch.zeros(1), **kwargs)  # noqa: E731
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, FLASH, with_sinks)
    network.model.language_model.config._attn_implementation_internal = FLASH


@pytest.fixture
def load(model, monkeypatch):
    def load(family, attention="sdpa"):
        kind = transformers.AutoModelForImageTextToText
        network = kind.from_pretrained(model(family), attn_implementation="eager" if attention == "eager" else "sdpa")
        torch.manual_seed(0)
        for weight in network.parameters():  # or attention is so even that positions hardly matter
            weight.data *= 4 if weight.dim() > 1 else 1
        if attention == FLASH:
            use_flash(monkeypatch, network)
        return network.train()

    return load


@contextmanager
def sharing(network):
    """Yield the list of what each pass shared."""
    passes = []
    with Patches() as patches:
        hooks = ModelHooks(ModelParts.of(network), passes.append, checks_labels=True)
        hooks.install(patches, can_share=True)
        hooks.shares = True
        yield passes


def encode(config, rows, left=False):
    """Make a batch. A row is a list of ("text", seed, length), ("video", seed) and ("image", seed)."""
    vision, sequences, media = config.vision_config, [], {"image": [], "video": []}
    for row in rows:
        ids = []
        for kind, seed, *length in row:
            generator = torch.Generator().manual_seed(seed)
            if kind == "text":
                ids += torch.randint(200, length, generator=generator).tolist()
                continue
            grid = [2 if kind == "video" else 1, 4, 4 + 2 * (seed % 2)]
            pixels = torch.randn(grid[0] * grid[1] * grid[2], 6 * vision.patch_size**2, generator=generator)
            media[kind].append((pixels, grid))
            pieces = grid[0] if config.model_type.startswith("qwen3") else 1  # each frame has a timestamp there
            tokens = [getattr(config, f"{kind}_token_id")] * (len(pixels) // 4 // pieces)
            ids += [7, config.vision_start_token_id, *tokens, config.vision_end_token_id] * pieces
        sequences.append(torch.tensor(ids))

    def padded(parts, value):
        return torch.nn.utils.rnn.pad_sequence(parts, True, value, "left" if left else "right")

    batch = {"input_ids": padded(sequences, 0), "attention_mask": padded(list(map(torch.ones_like, sequences)), 0)}
    # Every second token that is text has a label, also in the shared start.
    has_label = [(ids < 200) & (torch.arange(len(ids)) % 2 == 1) for ids in sequences]
    batch["labels"] = padded([ids.where(has, -100) for ids, has in zip(sequences, has_label, strict=True)], -100)
    for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if media[kind]:
            batch[name] = torch.cat([pixels for pixels, _ in media[kind]])
            batch[f"{kind}_grid_thw"] = torch.tensor([grid for _, grid in media[kind]])
    if TRANSFORMERS >= (5, 6):
        ids = batch["input_ids"]
        batch["mm_token_type_ids"] = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
    return batch


def gradient(network, batches):
    """Return the gradient of the sum of all tokens' losses."""
    network.zero_grad()
    for batch in batches:
        logits = network(**batch, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(
            logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="sum"
        )
        loss.backward()
    return torch.cat([(w.grad if w.grad is not None else 0 * w).flatten() for w in network.parameters()]).detach()


def assert_close(actual, expected):
    assert (actual - expected).norm() < 1e-5 * expected.norm()


def random_rows(seed):
    """Rows from few parts, so that they share everything, nothing, or some of their videos."""
    choose = random.Random(seed)

    def part():
        kind = choose.choice(["text", "video", "video", "image"])
        return (
            (kind, choose.randrange(3), choose.choice([1, 5, 40, 150]))
            if kind == "text"
            else (kind, choose.randrange(3))
        )

    rows = [[("video", 0), part()]]
    while len(rows) < 5:
        row = choose.choice(rows)
        row = row[: choose.randint(0, len(row))] + [part() for _ in range(choose.randint(0, 2))]
        rows += [row] * bool(row)
    return [[("text", 9, 3), *row] for row in rows]


@pytest.mark.parametrize("attention", ["eager", "sdpa", FLASH])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_that_of_each_row_alone(load, family, attention):
    network, shared_passes = load(family, attention), 0
    for seed in range(4):
        seed += 4 * (FAMILIES.index(family) * 3 + len(attention) % 3)
        rows = random_rows(seed)
        if seed % 4 == 2:
            network.gradient_checkpointing_enable({"use_reentrant": attention == "sdpa"})
        alone = gradient(network, [encode(network.config, [row]) for row in rows])
        batch = encode(network.config, rows, left=seed % 2)
        with sharing(network) as passes:
            assert_close(gradient(network, [label_logits.shorten(batch) if seed % 4 else batch]), alone)
        shared_passes += passes[0] is not None
    assert shared_passes >= 3


QUESTIONS = [("text", seed, 5) for seed in range(1, 4)]
A, B, C = (("video", seed) for seed in (0, 2, 4))  # 14 tokens each, in the same grid


@pytest.mark.parametrize(
    ("rows", "tokens", "videos"),
    [
        pytest.param([[A, QUESTIONS[0]]] * 3, 19, 1, id="everything"),
        pytest.param([[A, question] for question in QUESTIONS], 14 + 15, 1, id="the video"),
        pytest.param([[A, B, QUESTIONS[0]], [A, C, QUESTIONS[0]]], 16 + 2 * 17, 3, id="one of two videos"),
        pytest.param([[A, QUESTIONS[0]], [B, QUESTIONS[0]]], None, 2, id="only the tokens"),
        pytest.param([[question, A] for question in QUESTIONS], None, 3, id="the question comes first"),
    ],
)
def test_what_is_shared_is_computed_once(load, rows, tokens, videos):
    network, seen = load("qwen3vl"), {}
    alone = gradient(network, [encode(network.config, [row]) for row in rows])
    network.model.visual.register_forward_pre_hook(lambda _, args: seen.update(videos=len(args[0]) // 32))
    layer = network.model.language_model.layers[-1].mlp
    layer.register_forward_pre_hook(lambda _, args: seen.update(tokens=args[0].shape[:2].numel()))
    batch = encode(network.config, rows)
    with sharing(network):
        assert_close(gradient(network, [batch]), alone)
    assert seen == {"tokens": tokens or batch["input_ids"].numel(), "videos": videos}


def test_videos_that_differ_in_one_value_are_not_shared(load):
    network = load("qwen3vl")
    batch = encode(network.config, [[A, QUESTIONS[0]], [A, QUESTIONS[1]]])
    batch["pixel_values_videos"][-1, -1] += 1
    with sharing(network) as passes:
        network(**batch)
    assert passes == [None]


def test_a_padding_free_batch_is_shared_under_flash_attention(load):
    network, rows = load("qwen3vl", FLASH), [[A, QUESTIONS[0]], [B, QUESTIONS[0]], [A, QUESTIONS[1], QUESTIONS[2]]]
    batches = [encode(network.config, [row]) for row in rows]
    alone, lengths = gradient(network, batches), [batch["input_ids"].shape[1] for batch in batches]
    joined = {name: torch.cat([one[name] for one in batches], int("video" not in name)) for name in batches[0]}
    del joined["attention_mask"]
    given = [
        {name: value for name, value in one.items() if "pixel" not in name and name != "labels"} for one in batches
    ]
    joined["position_ids"] = torch.cat([network.model.get_rope_index(**one)[0] for one in given], dim=2)
    ends = torch.tensor([0, *lengths]).cumsum(0).int()
    joined.update(cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=max(lengths), max_length_k=max(lengths))
    with sharing(network) as passes:
        assert_close(gradient(network, [joined]), alone)
    assert len(passes[0]) == sum(lengths) - 14


def test_a_loss_that_reads_the_padding_runs_as_stock(load):
    network = load("qwen3vl")
    batch = encode(network.config, [[A, QUESTIONS[0]], [A, *QUESTIONS]])
    batch["labels"] = batch["input_ids"]
    stock = gradient(network, [batch])
    with sharing(network) as passes:
        assert_close(gradient(network, [batch]), stock)
    assert passes == [None]


def test_generation_is_left_alone(load):
    network = load("qwen3vl").eval()
    batch = encode(network.config, [[A, QUESTIONS[0]], [A, *QUESTIONS]], left=True)
    del batch["labels"]
    stock = network.generate(**batch, max_new_tokens=3, do_sample=False)
    with sharing(network) as passes:
        assert network.generate(**batch, max_new_tokens=3, do_sample=False).equal(stock)
    assert passes
    assert not any(passes)


@pytest.mark.slow("old", "newest")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("attention", ["eager", "sdpa", FLASH])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_self_check_passes_and_changes_nothing(load, family, attention, dtype):
    network = load(family, attention).to(dtype)
    state, weights = torch.get_rng_state(), [weight.clone() for weight in network.parameters()]
    with Patches() as patches:
        hooks = ModelHooks(ModelParts.of(network), lambda _: None, checks_labels=False)
        hooks.install(patches, can_share=True)
        assert self_check.why_it_differs(hooks, network, torch.device("cpu"), Patches) is None
    assert torch.get_rng_state().equal(state)
    assert all(module.training for module in network.modules())
    assert all(map(torch.equal, network.parameters(), weights))
    assert all(weight.grad is None for weight in network.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_catches_flash_attention_that_aligns_its_mask_at_the_top(load, monkeypatch, dtype):
    """Flash attention did so before version 2.1."""

    def old_flash(q, k, v, causal, softmax_scale):
        states = (one.transpose(1, 2) for one in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*states, is_causal=causal, scale=softmax_scale, enable_gqa=True).transpose(1, 2)

    monkeypatch.setitem(globals(), "flash", old_flash)
    network = load("qwen3vl", FLASH).to(dtype)
    with Patches() as patches:
        hooks = ModelHooks(ModelParts.of(network), lambda _: None, checks_labels=False)
        hooks.install(patches, can_share=True)
        assert "differed" in self_check.why_it_differs(hooks, network, torch.device("cpu"), Patches)
