"""Changes values in a config's text, and leaves its comments and layout alone.

PyYAML says where each key and value lies. Every edit is checked by reading the result back.
"""

import contextlib
import functools
import json
import pprint
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import yaml

from trainfeed.commands.job import Config, read_config
from trainfeed.errors import TrainfeedError
from trainfeed.runtime.console import plain

MARK = "tune:"
_WIDE = 2**30  # so that no line is folded


@dataclass(frozen=True)
class Change:
    """One edit to a config, and the reason that is written beside it."""

    key: str  # with dots, for a key inside a mapping
    value: object  # None removes the key
    why: str = ""


class _CannotEdit(Exception):
    pass


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes no aliases, and keeps each string on one line."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def spell(value: object) -> str:
    """Return a value as YAML, on one line."""
    text = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, width=_WIDE, allow_unicode=True, sort_keys=False)
    return text.strip()[1:-1]


@dataclass(frozen=True)
class ConfigText:
    """A config as text, so that edits keep its comments."""

    text: str  # YAML

    @classmethod
    def read(cls, path: Path) -> "ConfigText":
        """Read a config. JSON has no comments, so it is converted to YAML, which the frameworks also read."""
        values = read_config(path)
        try:
            text = path.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise TrainfeedError(f"The config {str(path)!r} is not UTF-8, which the frameworks need.") from None
        return cls(_dumped(values) if path.suffix == ".json" else text)

    @functools.cached_property
    def values(self) -> Config:
        values: Config = yaml.safe_load(self.text)
        return values

    def changed(self, changes: Iterable[Change]) -> "ConfigText":
        """Return a copy with the changes made, each marked by a comment."""
        result = self
        for change in changes:
            result = result._with(change)
        return result

    def under(self, header: Iterable[str]) -> str:
        """Return the text with `header` above it, as comments."""
        return "".join(f"# {plain(line)}".rstrip() + _line_end(self.text) for line in header) + self.text

    def without_header(self, start: str) -> "ConfigText":
        """Return a copy without the header that begins with `start` and ends with an empty comment line."""
        return ConfigText(re.sub(rf"\A# {re.escape(start)}.*\n(?:#.*\n)*?#\r?\n", "", self.text))

    def _with(self, change: Change) -> "ConfigText":
        before = self.values
        wanted = _with_value(before, change.key, change.value)
        if _is_same(wanted, before):
            return self
        for adds_first in (False, True):  # a line cannot follow every kind of last value
            with contextlib.suppress(_CannotEdit, yaml.YAMLError):
                edited = ConfigText(_edit(self, change, adds_first))
                if _is_same(edited.values, wanted):
                    return edited
        # One line cannot be changed alone: the file is one {...}, or the key comes from a merge, for example.
        kept = [line.strip() for line in self.text.splitlines() if line.lstrip().startswith("#")]
        return ConfigText("".join(f"{line}\n" for line in kept) + _edit(ConfigText(_dumped(before)), change))


def with_changes(values: Config, changes: Iterable[Change]) -> Config:
    """Return a copy of a parsed config with the changes made."""
    for change in changes:
        values = _with_value(values, change.key, change.value)
    return values


def _with_value(values: Config, key: str, value: object) -> Config:
    """Return a copy with `key` set. On the path of a dotted key, any value that is not a mapping becomes one."""
    name, _, rest = key.partition(".")
    if rest:
        value = _with_value(as_mapping(values.get(name)), rest, value)
    if value is None:
        return {other: kept for other, kept in values.items() if other != name}
    return {**values, name: value}


def as_mapping(value: object) -> Config:
    """Return the value as a dict, or {} if it is none. Both frameworks also accept a mapping as JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    return value if isinstance(value, dict) else {}


def _is_same(one: object, other: object) -> bool:
    """Compare two values. Unlike with ==, true differs from 1, and .nan equals itself."""
    return pprint.pformat(one, width=_WIDE) == pprint.pformat(other, width=_WIDE)


def _dumped(values: object) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_WIDE)


def _line_end(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _edit(config: ConfigText, change: Change, adds_first: bool = False) -> str:
    text, before = config.text, config.values
    mapping, names = yaml.compose(text, yaml.SafeLoader), change.key.split(".")
    if not isinstance(mapping, yaml.MappingNode) or mapping.flow_style:
        raise _CannotEdit
    wanted = _with_value(before, change.key, change.value)
    # Go down as far as the mappings are written as blocks. From there on, the whole value is replaced.
    while len(names) > 1 and (block := _own_block(mapping, names[0])):
        name, mapping = names.pop(0), block
        before, wanted = before[name], wanted[name]
    name, entry = names[0], _entry(mapping, names[0])
    was = f"was {spell(before[name])}" if name in before else "was not set"
    comment = plain(f"{MARK} {was}; {change.why}" if change.why else f"{MARK} {was}")
    line = f"{spell(name)}: {spell(wanted[name])}  # {comment}" if name in wanted else f"# {spell(name)}: {comment}"
    if entry is None:
        return _added(text, mapping, line, adds_first)
    key, value = entry
    if (unshared := _without_aliases(text, value, before[name])) != text:
        return _edit(ConfigText(unshared), change)
    # The user's own comment stays at the end of the line.
    return text[: key.start_mark.index] + line + text[_end_of(text, value) :]


def _entry(mapping: yaml.MappingNode, name: str) -> tuple[yaml.Node, yaml.Node] | None:
    """Return the nodes of a key and its value. If the key is written twice, the last one counts."""
    return next(((key, value) for key, value in reversed(mapping.value) if key.value == name), None)


def _own_block(mapping: yaml.MappingNode, name: str) -> yaml.MappingNode | None:
    """Return the key's value, if that is a mapping written as a block under the key."""
    if entry := _entry(mapping, name):
        key, value = entry
        if isinstance(value, yaml.MappingNode) and not value.flow_style and value.start_mark.index > key.end_mark.index:
            return value
    return None


def _without_aliases(text: str, node: yaml.Node, value: object) -> str:
    """Write the value out wherever an alias stands for this node, so that those keys keep it."""
    tokens = list(yaml.scan(text, yaml.SafeLoader)) if "*" in text else []
    anchors = {token.start_mark.index: token.value for token in tokens if isinstance(token, yaml.AnchorToken)}
    for token in reversed(tokens):
        if isinstance(token, yaml.AliasToken) and token.value == anchors.get(node.start_mark.index):
            text = text[: token.start_mark.index] + spell(value) + text[token.end_mark.index :]
    return text


def _end_of(text: str, node: yaml.Node) -> int:
    """Return where a node's text ends. A block's own end mark lies after the comments and empty lines below it."""
    if isinstance(node, yaml.MappingNode) and not node.flow_style:
        key, value = node.value[-1]
        return max(key.end_mark.index, _end_of(text, value))  # an alias has the marks of its anchor
    if isinstance(node, yaml.SequenceNode) and not node.flow_style:
        return _end_of(text, node.value[-1])
    return len(text[: node.end_mark.index].rstrip())


def _added(text: str, mapping: yaml.MappingNode, line: str, as_first: bool) -> str:
    first = mapping.value[0][0].start_mark
    new_line = _line_end(text) + " " * first.column
    if as_first:
        return text[: first.index] + line + new_line + text[first.index :]
    at = _end_of(text, mapping)
    at += len(text[at:].split("\n", 1)[0].rstrip("\r"))  # past any comment on that line
    return text[:at] + new_line + line + text[at:]
