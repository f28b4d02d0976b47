"""Tests archives that `split` has cut into volumes."""

import os
import random
import re

import pytest
from support.archives import pack, split

from trainfeed.video.sources.archives.lookup import Archives

SIZE = 10_240
FILES = {f"v/{number}.mp4": random.Random(number).randbytes(7_000 + 1_111 * number) for number in range(7)}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def read(archives, name):
    member = archives.find(name)
    member.verify()
    with member.open() as file:
        return file.read()


def assert_whole(archives, files=FILES):
    assert {name: read(archives, name) for name in files} == files
    assert not archives.flaws


def count_readable(archives, cause):
    """Check that each member gives its own bytes, or an error with this cause."""
    (flaw,) = archives.flaws
    assert re.search(cause, flaw)
    readable = 0
    for name, data in FILES.items():
        try:
            assert read(archives, name) == data
            readable += 1
        except OSError as error:
            assert re.search(cause, str(error))
    return readable


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("x.tar", (SIZE, ".part.")),
        ("x.tar", (SIZE, ".part")),
        ("x.tar", (9_999, ".", "-d")),
        ("x.tar", (SIZE, "_", "-a3")),
        ("x.tar", (None, ".part-", "-n7")),
        ("x.tar", (512, ".", "-d")),  # volumes start at headers, and their counter goes from 89 to 9000
        ("x.tar", (111, ".")),  # one is x.tar.gz, and the counter goes from yz to zaaa
        ("x.tar", (10**6, ".")),
        ("x.tar.gz", (9_999, ".")),
        ("x.tar.gz", (50_000, ".part", "-d")),
        ("x.zip", (9_999, ".", "-a3", "--numeric-suffixes=1")),
    ],
    ids=str,
)
def test_volumes_are_read_as_one_archive(tmp_path, name, how):
    volumes = split(pack(tmp_path / name, FILES), *how)
    for pattern in (tmp_path / "*", volumes[0], volumes[-1]):
        archives = Archives(pattern)
        assert archives.paths == [str(volumes[0])]
    assert_whole(archives)
    assert read(archives, "x/v/6.mp4") == FILES["v/6.mp4"]  # as if unpacked into a folder of its name


def test_counters_need_no_padding(tmp_path):
    for number, volume in enumerate(split(pack(tmp_path / "x.tar", FILES), 5_000), 1):
        volume.rename(tmp_path / f"x.tar.part{number}")
    assert_whole(Archives(tmp_path / "*"))


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "zip"])
def test_complete_archives_with_names_like_those_of_volumes_stay_apart(tmp_path, kind):
    for number, (name, data) in enumerate(FILES.items()):
        pack(tmp_path / f"x.{kind}", {name: data}).rename(tmp_path / f"x.{kind}.{number:02}")
    archives = Archives(tmp_path / "*")
    assert len(archives.paths) == len(FILES)
    assert_whole(archives)


def test_volumes_that_start_with_members_which_are_zips_stay_together(tmp_path):
    files = {f"{number}.npz": b"PK\x03\x04" + bytes([number]) * 500 for number in range(9)}
    split(pack(tmp_path / "x.tar", {"x" * 101: b"", **files}), 1024)  # a long name takes three blocks
    assert (tmp_path / "x.tar.ac").read_bytes()[:2] == (tmp_path / "x.tar.ad").read_bytes()[:2] == b"PK"
    assert_whole(Archives(tmp_path / "*"), files)


def test_files_beside_the_volumes_are_not_taken_for_volumes(tmp_path):
    split(pack(tmp_path / "x.tar", FILES), SIZE)
    pack(tmp_path / "x.tar.gz", {"other.mp4": b"other"})
    (tmp_path / "x.tar.asc").write_text("a signature")
    assert_whole(Archives(tmp_path / "*"), {**FILES, "other.mp4": b"other"})


@pytest.mark.parametrize(("name", "readable"), [("x.tar", [0, 2, 4, 5]), ("x.tar.gz", [0, 2, 4, 6])])
@pytest.mark.parametrize("options", [(), ("-d",)], ids=["letters", "digits"])
@pytest.mark.parametrize("missing", range(4))
def test_a_missing_volume_is_named_and_what_precedes_it_is_read(tmp_path, name, options, missing, readable):
    volumes = split(pack(tmp_path / name, FILES), 20_000, ".part.", *options)
    for volume in volumes[missing:] if missing == 3 else [volumes[missing]]:
        volume.rename(volume.with_name(f"away-{volume.name}"))
    assert count_readable(Archives(tmp_path / "x.*"), f"its volume '{volumes[missing]}'") == readable[missing]
    for volume in tmp_path.glob("away-*"):
        volume.rename(volume.with_name(volume.name.removeprefix("away-")))
    assert_whole(Archives(tmp_path / "x.*"))


@pytest.mark.parametrize("name", ["x.tar", "x.tar.gz", "x.zip"])
@pytest.mark.parametrize(("size", "short"), [(20_000, 0), (20_000, 2), (20_000, -1), (50_000, 0), (50_000, 1)])
def test_a_short_volume_is_named_and_never_gives_other_bytes(tmp_path, name, size, short):
    volumes = split(pack(tmp_path / name, FILES), size)
    if not volumes[short].read_bytes().strip(b"\0"):  # it has only the tar's padding
        volumes.pop().unlink()
    length = len(volumes[short].read_bytes().rstrip(b"\0"))
    for left in (length - 1, length - 512, length // 2, 1_000, 0):
        os.truncate(volumes[short], left)
        count_readable(Archives(tmp_path / "*"), f"'{volumes[short]}'( has only| short| or)")


@pytest.mark.parametrize("name", ["x.tar", "x.tar.gz"])
def test_a_change_to_any_volume_is_noticed(tmp_path, name):
    volumes = split(pack(tmp_path / name, FILES), SIZE)
    archives = Archives(tmp_path / "*")
    for volume in volumes:
        identity = archives.find("v/0.mp4").identity()
        os.utime(volume, (0, 0))
        assert archives.find("v/0.mp4").identity() != identity

    found, digest = archives.find("v/6.mp4"), archives.digest
    changed = {**FILES, "v/6.mp4": FILES["v/6.mp4"][::-1], "new.mp4": b"new"}
    for volume in split(pack(tmp_path / "new" / name, changed), SIZE)[1:]:
        volume.replace(tmp_path / volume.name)
    with pytest.raises(OSError, match="changed while it was read"), found.open() as file:
        file.read()
    assert read(archives, "v/6.mp4") == changed["v/6.mp4"]
    assert_whole(Archives(tmp_path / "x.*"), changed)
    assert archives.digest != digest
