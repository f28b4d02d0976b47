import json

import pytest
import yaml

from llamafactory_ext.commands.tune import LlamaFactoryTuneAdapter
from swift_ext.commands.tune import SwiftTuneAdapter
from trainfeed.commands.tune.config_text import Change, ConfigText
from trainfeed.errors import TrainfeedError


def changed(text, key, value, why=""):
    return ConfigText(text).changed([Change(key, value, why)]).text


def test_only_the_changed_lines_differ_and_each_says_why():
    text = "### model\nmodel:   'a'  # mine\n\nbatch: 1   # it fitted\nrate: 1e-4\nold: 3\n# the end\n"
    changes = [Change("batch", 8, "fuller"), Change("new", True, "needed"), Change("old", None), Change("model", "a")]
    assert ConfigText(text).changed(changes).text == (
        "### model\nmodel:   'a'  # mine\n\nbatch: 8  # tune: was 1; fuller   # it fitted\nrate: 1e-4\n"
        "# old: tune: was 3\nnew: true  # tune: was not set; needed\n# the end\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        "a: 1  # kept\r\nb: 1\r\n",
        "---\nb: 1\na: 1  # kept\n...\n",
        "  a: 1  # kept\n  b: 1",
        "a: 0\nb: 1  # kept\na: 1\n",
        "b: 1  # kept\n'a' :\n  1\n",
        "a: &size 1\nb: *size  # kept\n",
        "b: &size 1  # kept\na: *size\n",
        "base: &base {a: 1}\n<<: *base\nb: 1  # kept\n",
        "a:\n- x\n- y\n\n# kept\nb: 1\n",
        "a: |\n  some\n  text\n\n# kept\nb: 1\n",
        "a:\nb: 1  # kept\n",
        "a: 1  # kept\nb: 1\nc: |\n  last\n",
        "a: 1  # kept\nb: 1\nc: |\n  no line end",
        "a: 1  # kept\nb: &one 1\nc:\n- *one\n",
        "# kept\n{a: 1, b: 1}\n",
        "名: 视频 😀  # kept\na: 1\nb: 1\n",
    ],
)
def test_any_way_of_writing_yaml_keeps_its_comments_and_its_other_values(text):
    result = ConfigText(text).changed([Change("a", 8), Change("z", "on")]).under(["A header."])
    assert yaml.safe_load(result) == {**yaml.safe_load(text), "a": 8, "z": "on"}
    assert "# kept" in result
    assert result.count("# tune:") == 2
    assert result.count("\r\n") == (result.count("\n") if "\r" in text else 0)


@pytest.mark.parametrize("text", ["t:\n  x: 1  # kept\n", "t: {x: 1}  # kept\n", "t: '{\"x\": 1}'  # kept\n"])
def test_a_key_inside_a_mapping_joins_the_others(text):
    result = changed(text, "t.y", "fast")
    assert yaml.safe_load(result) == {"t": {"x": 1, "y": "fast"}}
    assert "# kept" in result


@pytest.mark.parametrize(
    "text", ["a\nb: 2", "a\u2028b: 2", "a\x85b: 2", "'\" # &x *y", "\x1b[2J", "[1, 2", "1", "a, b"]
)
def test_the_users_text_stays_text_in_values_and_comments(text):
    config = ConfigText(yaml.safe_dump({"a": text, "c": 1})).changed([Change("a", [text], text), Change("d", text)])
    result = config.under([text])
    assert yaml.safe_load(result) == {"a": [text], "c": 1, "d": text}
    assert result.replace("\n", "").isprintable()


def test_json_and_a_byte_order_mark_become_plain_yaml(tmp_path):
    values = {"model": "视频", "rate": 1e-05, "text": "no"}
    (tmp_path / "a.json").write_text(json.dumps(values, indent="\t"))
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(values), encoding="utf-8-sig")
    for name in ("a.json", "a.yaml"):
        assert yaml.safe_load(ConfigText.read(tmp_path / name).under(["A header."])) == values
    (tmp_path / "a.yaml").write_text("model: a", encoding="utf-16")
    with pytest.raises(TrainfeedError, match="not UTF-8"):
        ConfigText.read(tmp_path / "a.yaml")


def test_overrides_are_read_in_each_frameworks_syntax():
    def read(adapter, *words):
        return ConfigText("a: 1").changed(adapter.overrides(list(words))).values

    assert read(LlamaFactoryTuneAdapter, "a=2", "t.x=b=c", "f=false") == {"a": 2, "t": {"x": "b=c"}, "f": False}
    words = "--a=007", "--data-set", "x#5", "y", "--flag", "--n", "4", "--off", "false"
    assert read(SwiftTuneAdapter, *words) == {"a": "007", "data_set": ["x#5", "y"], "flag": True, "n": 4, "off": False}
    for adapter, word in (
        (LlamaFactoryTuneAdapter, "--minute"),
        (LlamaFactoryTuneAdapter, "a=[1"),
        (SwiftTuneAdapter, "a=2"),
    ):
        with pytest.raises(TrainfeedError, match="neither an option nor an override"):
            read(adapter, word)
