"""Turns a batch's token ids into text, marks which parts are media or carry loss, and makes text safe to show."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from trainfeed.commands.show.encoder import KINDS, Encoder, RowContents
from trainfeed.loader.fillers import IGNORED
from trainfeed.runtime.console import plain
from trainfeed.video.convert import Size
from trainfeed.video.sources import places

_MAX_CHARACTERS = 8000  # of one sequence
_MAX_PIECES = 120
_KEPT_REPEATS = 2  # at each end of a video whose frames each have a time and markers
_STAMP = re.compile(r"<(\d+\.\d+) seconds>(?:<\|vision_start\|>)?$")
_URL = re.compile(r"://\S+")
_MAX_QUOTED = 700


@dataclass(frozen=True)
class Piece:
    """Consecutive tokens of the same kind and the same loss weight."""

    text: str
    tokens: int = 0
    media: str | None = None  # the kind, if these tokens are placeholders for media
    weight: float = 0.0  # in the loss
    is_gap: bool = False  # the text is ours, and says what is left out


@dataclass(frozen=True)
class Sequence:
    """One sequence of a batch, as the page shows it."""

    title: str
    tokens: dict[str, int]  # by kind. They add up to its length
    with_loss: int | None  # None where there is no loss per token
    pieces: list[Piece]
    stamps: list[float | None]  # the time that is written before each run of video tokens
    hides_secrets: bool

    @property
    def length(self) -> int:
        return sum(self.tokens.values())


def sequences_in(batch: Mapping[str, torch.Tensor], encoder: Encoder, contents: RowContents) -> Iterator[Sequence]:
    """Yield each sequence of the batch, without the tokens that the attention mask hides, such as padding."""
    ids = batch["input_ids"]

    def beside_ids(name: str) -> torch.Tensor | None:
        values = batch.get(name)
        return values if isinstance(values, torch.Tensor) and values.shape == ids.shape else None

    mask, scale = beside_ids("attention_mask"), beside_ids("loss_scale")
    labels = beside_ids("labels") if encoder.has_token_loss else None
    weights = torch.zeros(ids.shape) if labels is None else labels.ne(IGNORED) * (1.0 if scale is None else scale)
    kinds = _kinds_of_tokens(encoder.placeholders, contents, ids)
    for at in range(len(ids)):
        kept = slice(None) if mask is None else mask[at].ne(0)
        pieces = list(_pieces(ids[at, kept].tolist(), weights[at, kept].tolist(), kinds, encoder))
        yield sequence_of(_title(batch, at, encoder), pieces, labels is not None)


def _title(batch: Mapping[str, torch.Tensor], at: int, encoder: Encoder) -> str:
    if (is_desirable := batch.get("kto_tags")) is not None:
        return "Desirable" if is_desirable[at] else "Undesirable"
    if encoder.has_pairs:
        return ("Chosen", "Rejected")[at]
    return f"Sequence {at + 1}" if len(batch["input_ids"]) > 1 else ""


def _kinds_of_tokens(placeholders: Mapping[int, str], contents: RowContents, ids: torch.Tensor) -> dict[int, str]:
    """Return the kind of each media token. Some models use the image token for frames, and some use negative ids."""
    names = {**dict.fromkeys(ids[ids < 0].tolist(), ""), **placeholders}
    present = [kind for kind in KINDS if contents.media[kind]]
    kinds: dict[int, str] = {}
    for token, name in names.items():
        named = next((kind for kind in KINDS if kind in name.lower()), "media")
        kinds[token] = present[0] if len(present) == 1 and named != "audio" else named
    return kinds


def _pieces(ids: list[int], weights: list[float], kinds: dict[int, str], encoder: Encoder) -> Iterator[Piece]:
    runs = itertools.groupby(zip(ids, weights, strict=True), lambda token: (kinds.get(token[0]), token[1]))
    for (kind, weight), run in runs:
        tokens = [token for token, _ in run]
        text = "" if kind else encoder.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        yield Piece(text, len(tokens), kind, weight)


def sequence_of(title: str, pieces: list[Piece], has_labels: bool) -> Sequence:
    """Count the tokens in `pieces`, and return them shortened for the page, with secrets hidden."""
    tokens: Counter[str] = Counter()
    for piece in pieces:
        if piece.media:
            tokens[piece.media] += piece.tokens
    if has_labels:
        tokens["prompt"] = sum(piece.tokens for piece in pieces if not piece.media and not piece.weight)
        tokens["answer"] = sum(piece.tokens for piece in pieces if not piece.media and piece.weight)
    else:
        tokens["text"] = sum(piece.tokens for piece in pieces if not piece.media)
    with_loss = sum(piece.tokens for piece in pieces if piece.weight) if has_labels else None
    stamps = [_stamp(before) for before, piece in itertools.pairwise(pieces) if piece.media == "video"]
    safe = [dataclasses.replace(piece, text=without_secrets(piece.text)) for piece in pieces]
    shown = [dataclasses.replace(piece, text=visible(piece.text)) for piece in _fewer(_folded(safe))]
    return Sequence(title, dict(tokens), with_loss, _shortened(shown), stamps, safe != pieces)


def _stamp(piece: Piece) -> float | None:
    found = _STAMP.search(piece.text[-64:])
    return float(found[1]) if found else None


def _folded(pieces: list[Piece]) -> list[Piece]:
    """Leave out the middle of a long series of media that each follow the same text, apart from its digits."""
    units: list[list[Piece]] = []
    for piece in pieces:
        if piece.media and units and not units[-1][-1].media:
            units[-1].append(piece)
        else:
            units.append([piece])

    def pattern(unit: list[Piece]) -> list[tuple[str, str | None, float]]:
        return [(re.sub(r"\d+", "0", piece.text), piece.media, piece.weight) for piece in unit]

    folded: list[Piece] = []
    for _, alike in itertools.groupby(units, pattern):
        series = list(alike)
        if len(middle := series[_KEPT_REPEATS:-_KEPT_REPEATS]) > 1:
            series[_KEPT_REPEATS:-_KEPT_REPEATS] = [[Piece(f"{len(middle):,} more like these", is_gap=True)]]
        folded += itertools.chain.from_iterable(series)
    return folded


def _fewer(pieces: list[Piece]) -> list[Piece]:
    half = _MAX_PIECES // 2
    if len(pieces) <= _MAX_PIECES:
        return pieces
    return [*pieces[:half], Piece("the middle of the row is left out", is_gap=True), *pieces[-half:]]


def _shortened(pieces: list[Piece]) -> list[Piece]:
    """Cut the middle out of the longest pieces, so that a huge prompt leaves room for its answer."""
    room, lengths = _MAX_CHARACTERS, sorted(len(piece.text) for piece in pieces)
    while lengths and lengths[0] * len(lengths) <= room:
        room -= lengths.pop(0)
    if not lengths:
        return pieces
    half, shortened = room // len(lengths) // 2, []
    for piece in pieces:
        if len(piece.text) < lengths[0]:
            shortened.append(piece)
            continue
        gap = Piece(f"{len(piece.text) - 2 * half:,} characters left out", is_gap=True)
        head, tail = (dataclasses.replace(piece, text=text) for text in (piece.text[:half], piece.text[-half:]))
        shortened += [head, gap, tail]
    return shortened


def without_secrets(text: str) -> str:
    """Hide passwords and queries in URLs. Other text stays, because a prompt has question marks of its own."""
    return _URL.sub(lambda url: places.without_secrets(url[0]), text)


def visible(text: str) -> str:
    """Escape every character that does not print, except line breaks and tabs."""
    return re.sub(r"[^\n\t]+", lambda part: plain(part[0]), text)


def quoted(text: str) -> str:
    """Return a name, a message or a turn in a form that is safe to show. A long one loses its middle."""
    text, half = visible(without_secrets(text)), _MAX_QUOTED // 2
    if len(text) <= _MAX_QUOTED:
        return text
    return f"{text[:half]} [{len(text) - _MAX_QUOTED:,} characters left out] {text[-half:]}"


def size_of(size: Size) -> str:
    """Return a size as "width x height"."""
    return f"{size[1]} x {size[0]}"
