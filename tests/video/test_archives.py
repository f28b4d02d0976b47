"""Tests finding and reading files in archives."""

import errno
import fcntl
import gzip
import io
import multiprocessing
import os
import random
import re
import sqlite3
import stat
import subprocess
import tarfile
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.archives import KINDS, pack, zip_in_gbk
from support.clips import draw, read_barcode

from trainfeed import Settings, SettingsError, VideoError, probe_video, read_video
from trainfeed.reading.session import ReadingSession
from trainfeed.video.sources.archives import contents, members, tar_format, zip_format
from trainfeed.video.sources.archives import index as indexing
from trainfeed.video.sources.archives.lookup import Archives
from trainfeed.video.sources.read_errors import fault_of


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    return indexing.cache_folder()


@pytest.fixture
def small_blocks(monkeypatch):
    """Give small files many seek points, and keep only some of their blocks."""
    monkeypatch.setattr(tar_format, "_SPACING", 40_000)
    monkeypatch.setattr(zip_format, "_BLOCK_BYTES", 10_000)
    monkeypatch.setattr(contents, "_KEPT_BYTES", 30_000)


def mixed_bytes(rng, size):
    """Return stretches that deflate stores, codes, and copies from near and far."""
    data = bytearray()
    while len(data) < size:
        count = rng.randrange(1, 30_000)
        start = max(len(data) - rng.randrange(1, 32_000), 0)
        noise = rng.randbytes(count)
        data += rng.choice([noise, noise.hex().encode(), data[start : start + count // 9], bytes(count)])
    return bytes(data[:size])


def read(archives, path, root=""):
    with archives.find(str(path), str(root)).open() as file:
        return file.read()


def picture(number):
    file = io.BytesIO()
    Image.fromarray(draw(number)).save(file, "png")
    return file.getvalue()


@pytest.mark.parametrize("kind", KINDS)
def test_a_video_in_an_archive_is_the_plain_file(tmp_path, clip, kind):
    archive = pack(tmp_path / kind, {"first.txt": b"x" * 777, "videos/a.mp4": clip})
    for arguments in ({"num_frames": 5}, {"num_frames": 4, "sampling": "fast"}):
        ours, plain = read_video("videos/a.mp4", **arguments, video_archives=archive), read_video(clip, **arguments)
        np.testing.assert_array_equal(ours.data, plain.data)
        assert (ours.indices, ours.timestamps) == (plain.indices, plain.timestamps)
    assert probe_video("videos/a.mp4#t=2,4", video_archives=[str(tmp_path / "*.*")]).num_frames == 50


@pytest.mark.parametrize("kind", [*KINDS, "in parts"])
def test_any_seek_gives_the_members_bytes(tmp_path, kind, small_blocks):
    rng = random.Random(kind)
    files = {f"{size}.bin": mixed_bytes(rng, size) for size in (0, 1, 400_000, 512, 10_000, 250_001, 7)}
    path = pack(tmp_path / (kind if kind in KINDS else "parts.tar"), files)
    if kind not in KINDS:  # as bgzip writes it
        data = path.read_bytes()
        path.write_bytes(b"".join(gzip.compress(data[at : at + 65_280]) for at in range(0, len(data), 65_280)))
    archives = Archives(path)
    assert not archives.flaws
    for name, data in files.items():
        assert read(archives, name) == data
        with archives.find(name).open() as file:
            assert file.seek(0, os.SEEK_END) == len(data)
            for _ in range(30):
                start, count = rng.randrange(len(data) + 9), rng.randrange(70_000)
                file.seek(start)
                assert file.read(count) == data[start : start + count]


def test_a_gzip_is_read_only_near_the_member_and_its_index_is_small(tmp_path, cache, monkeypatch):
    rng = random.Random(0)
    files = {f"{number}.bin": rng.randbytes(500_000) for number in range(12)}
    archives = Archives(pack(tmp_path / "a.tar.gz", files))
    counts, inflate = [], tar_format.inflate
    monkeypatch.setattr(tar_format, "inflate", lambda *args: counts.append(args[2]) or inflate(*args))
    assert read(archives, "11.bin") == files["11.bin"]
    assert sum(counts) < 1_700_000
    assert sum(path.stat().st_size for path in cache.glob("*.index")) < 32_768


def test_archives_from_the_tar_command(tmp_path, clip):
    name = Path("视频 é", "n" * 120, "a[1].mp4")
    (tmp_path / "in" / name).parent.mkdir(parents=True)
    (tmp_path / "in" / name).write_bytes(clip.read_bytes())
    for form in ("gnu", "pax"):
        path = tmp_path / f"[{form}].tgz"
        subprocess.run(["tar", f"--format={form}", "-czf", path, "-C", tmp_path / "in", "."], check=True)
        assert read(Archives(path), name) == clip.read_bytes()


def test_names_from_windows_and_macos(tmp_path):
    path = pack(
        tmp_path / "stored.zip", {"a\\b.mp4": b"1", "XXXXXX.mp4": b"2", "__MACOSX/c/x.mp4": b"", "c/x.mp4": b"3"}
    )
    path.write_bytes(path.read_bytes().replace(b"XXXXXX", "e\u0301猫".encode()))  # with no flag for UTF-8
    archives = Archives(path)
    assert [read(archives, name) for name in ("a/b.mp4", "a\\b.mp4", "é猫.mp4", "x.mp4")] == [b"1", b"1", b"2", b"3"]


def test_rows_keep_the_paths_that_they_came_with(tmp_path):
    top = tmp_path / "set"
    pack(top / "0_30_s/videos_1.tar.gz", {"academic_source/Charades/a.mp4": b"llava"})
    pack(top / "CLEVRER/CLEVRER_part1.zip", {"train/b.mp4": b"beside"})
    pack(top / "STAR/STAR_part1.zip", {"STAR/c.mp4": b"above"})
    pack(top / "clips.zip", {"d.mp4": b"by name"})
    pack(top / "vid.zip", {"/mnt/volume/e.mp4": b"deep"})
    for split in ("train", "val"):
        pack(top / split / "x.tar", {"0.mp4": split.encode()})
    archives = Archives(f"{top}/**")
    for path, root, expected in [
        ("academic_source/Charades/a.mp4", "", b"llava"),
        (top / "academic_source/Charades/a.mp4", "", b"llava"),
        ("/their/disk/academic_source/Charades/a.mp4", "/their/disk", b"llava"),
        ("Charades/a.mp4", top / "academic_source", b"llava"),
        ("./CLEVRER/train/b.mp4", "", b"beside"),
        ("../set/CLEVRER/train/b.mp4", "", b"beside"),
        (f"file://{top}/CLEVRER/train/b.mp4", "", b"beside"),
        ("./STAR/c.mp4", "", b"above"),
        ("clips/d.mp4", "", b"by name"),
        ("e.mp4", "", b"deep"),
        ("val/0.mp4", "", b"val"),
        (top / "train/0.mp4", top / "train", b"train"),
    ]:
        assert read(archives, path, root) == expected, path
    for other_video in ("test/0.mp4", "val/b.mp4", "/elsewhere/d.mp4", "harades/a.mp4"):
        with pytest.raises(FileNotFoundError, match=r"in the 7 archives .* The nearest is .*mp4' in"):
            read(archives, other_video)
    with pytest.raises(OSError, match=r"fits both '0.mp4' in '.*train/x.tar' and '0.mp4' in '.*val/x.tar'"):
        archives.find("0.mp4")
    Path("e.mp4").touch()
    assert archives.find("e.mp4") is archives.find("https://example.com/d.mp4") is None


def test_a_name_that_matches_two_members_names_both(tmp_path, clip):
    path = pack(tmp_path / "a.tar", {"x/a.mp4": clip, "y/a.mp4": clip})
    (tmp_path / "same.tar").symlink_to(path)
    assert probe_video("x/a.mp4", video_archives=tmp_path / "*.tar").num_frames == 250
    with pytest.raises(VideoError, match=r"'x/a\.mp4' in .* and 'y/a\.mp4' in") as raised:
        read_video("a.mp4", video_archives=path)
    assert raised.value.fault == "file"


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_that_is_cut_short_loses_only_what_is_gone(tmp_path, kind, small_blocks):
    rng = random.Random(1)
    files = {f"{number}.mp4": rng.randbytes(50_000) + b"PK\x07\x08" + bytes(9) for number in range(4)}
    data = pack(tmp_path / kind, files).read_bytes()
    for whole in range(4):
        (tmp_path / kind).write_bytes(data[: 25_000 + 50_500 * whole])
        archives = Archives(tmp_path / kind)
        assert re.search(f"{kind}' is cut short", archives.flaws[0])
        for number, (name, content) in enumerate(files.items()):
            if number < whole:
                assert read(archives, name) == content
            else:
                with pytest.raises(OSError, match=f"{kind}'.* is cut short"):
                    read(archives, name)
    for size in (0, 3, 20, 40, *rng.sample(range(len(data)), 6), len(data) - 1):
        (tmp_path / kind).write_bytes(data[:size])
        archives = Archives(tmp_path / kind)
        for name, content in files.items():
            try:
                assert read(archives, name) == content
            except OSError as error:
                assert kind in str(error)
                assert size < len(data) - 1


def test_a_gzip_with_a_wrong_checksum_or_an_unwritten_end_is_named(tmp_path, small_blocks):
    rng = random.Random(2)
    files = {f"{number}.mp4": rng.randbytes(100_000) for number in range(4)}
    data = pack(tmp_path / "a.tar.gz", files).read_bytes()
    for damaged, flaw, whole in (
        (data[:-8] + bytes(4) + data[-4:], "fails its checksum", 4),
        (data[:250_000].ljust(len(data), b"\0"), "cut short", 2),
    ):
        (tmp_path / "a.tar.gz").write_bytes(damaged)
        archives = Archives(tmp_path / "a.tar.gz")
        assert flaw in archives.flaws[0]
        assert [read(archives, name) for name in list(files)[:whole]] == list(files.values())[:whole]
    with pytest.raises(OSError, match="cut short inside it"):
        read(archives, "2.mp4")


def test_bytes_that_cannot_be_inflated_are_the_files_fault(tmp_path, clip):
    data = bytearray(pack(tmp_path / "a.zip", {"a.mp4": clip}).read_bytes())
    data[35] = 0xFF
    (tmp_path / "a.zip").write_bytes(data)
    with pytest.raises(VideoError, match="its archive is damaged") as raised:
        read_video("a.mp4", video_archives=tmp_path / "a.zip")
    assert raised.value.fault == "file"


def test_links_and_paths_that_lead_out_are_never_followed(tmp_path, clip):
    with tarfile.open(pack(tmp_path / "a.tar", {"../out.mp4": clip, "a/../../up.mp4": clip}), "a") as tar:
        for name, kind in (("soft.mp4", tarfile.SYMTYPE), ("hard.mp4", tarfile.LNKTYPE), ("dir", tarfile.SYMTYPE)):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, str(clip.parent if name == "dir" else clip)
            tar.addfile(link)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        link = zipfile.ZipInfo("zipped.mp4")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        archive.writestr(link, str(clip))
        archive.write(clip, "bzip.mp4", zipfile.ZIP_BZIP2)
    causes = dict.fromkeys(("soft.mp4", "hard.mp4", "zipped.mp4"), "links in archives are never followed")
    causes.update(dict.fromkeys(("../out.mp4", "out.mp4", "up.mp4", f"dir/{clip.name}"), "no such file"))
    for name, cause in {**causes, "bzip.mp4": "zip method 12"}.items():
        with pytest.raises(VideoError, match=cause):
            probe_video(name, video_archives=tmp_path / "a.*")


def test_a_member_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.mp4", b"x")
        archive.infolist()[0].file_size = members.MAX_MEMBER_BYTES + 1
    monkeypatch.delattr(zip_format, "Deflated")
    with pytest.raises(VideoError, match="34,359,738,369 bytes, over the limit of 32 GiB"):
        read_video("a.mp4", video_archives=tmp_path / "a.zip")


def test_folders_of_frames(tmp_path):
    pack(tmp_path / "part1.tar.gz", {f"frames/a/{number}.png": picture(number) for number in (10, 1)})
    pack(tmp_path / "part2.zip", {"frames/a/2.png": picture(2), "frames/a/deeper/3.png": picture(3)})
    pack(tmp_path / "b.zip", {"1.png": picture(7)})
    for name, expected in (("frames/a/", [1, 2, 10]), ("a#fps=3", [1, 2, 10]), ("b", [7])):
        assert list(map(read_barcode, read_video(name, video_archives=tmp_path / "*.*").data)) == expected
    pack(tmp_path / "part3.zip", {"frames/a/2.png": picture(2)})
    with pytest.raises(VideoError, match=r"fits both .*part2.zip.*part3.zip"):
        read_video("frames/a", video_archives=tmp_path / "*.*")


def test_a_folder_that_may_have_lost_frames_is_refused(tmp_path):
    names = ["mixed/1.png", "whole/1.png", "whole/2.png", "mixed/2.png", "last/1.png", "last/2.png"]
    path = pack(tmp_path / "a.tar", dict.fromkeys(names, picture(1)))
    with tarfile.open(path) as tar:
        os.truncate(path, tar.getmember("last/2.png").offset)
    assert probe_video("whole", video_archives=path).num_frames == 2
    for name in ("mixed", "last"):
        with pytest.raises(VideoError, match="files of this folder may be lost"):
            probe_video(name, video_archives=path)


def test_an_archive_that_changes_is_indexed_again(tmp_path):
    path = pack(tmp_path / "a.tar.gz", {"a.mp4": b"old"})
    archives = Archives(path)
    old, identity, digest = archives.find("a.mp4"), archives.find("a.mp4").identity(), archives.digest
    (copy := tmp_path / "node2" / path.name).parent.mkdir()
    copy.write_bytes(path.read_bytes())
    assert Archives(copy).digest == digest
    pack(tmp_path / "new.tar.gz", {"a.mp4": b"new"}).replace(path)
    with pytest.raises(OSError, match="changed while it was read"):
        old.open()
    assert read(archives, "a.mp4") == b"new"
    assert archives.find("a.mp4").identity() != identity
    assert archives.digest != digest


def test_processes_share_the_indexing_and_later_ones_do_none(tmp_path, monkeypatch, capfd):
    paths = [pack(tmp_path / "set" / kind, {f"{kind}.mp4": kind.encode()}) for kind in KINDS]
    listing_of, log = indexing._listing_of, tmp_path / "log"

    def logged(file, *details):
        with open(log, "a") as lines:
            print(file.name, file=lines)
        return listing_of(file, *details)

    def start():
        archives = Archives(tmp_path / "set" / "*")
        assert [read(archives, f"{kind}.mp4").decode() for kind in KINDS] == list(KINDS)

    monkeypatch.setattr(indexing, "_listing_of", logged)
    (tmp_path / "set").chmod(0o555)
    ranks = [multiprocessing.get_context("fork").Process(target=start) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert "Indexing 7 archives" in capfd.readouterr().err
    start()
    assert not capfd.readouterr().err
    assert sorted(log.read_text().splitlines()) == sorted(map(str, paths))
    assert sorted((tmp_path / "set").iterdir()) == sorted(paths)
    (tmp_path / "set").chmod(0o755)


def test_indexing_reports_its_progress(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(indexing, "_REPORT_EVERY_S", 0)
    Archives(pack(tmp_path / "a.tar.gz", {"a": bytes(3_000_000)}))
    assert re.search(r"Indexed 0 of 1 archives, .* of 3\.\d kB", capfd.readouterr().err)


def test_an_index_that_is_deleted_or_damaged_is_made_again(tmp_path, cache):
    path = pack(tmp_path / "a.tar.gz", {"a.mp4": b"a"})
    archives = Archives(path)
    for pattern in ("*.index", "*.catalog", "*"):
        for file in cache.glob(pattern):
            file.unlink()
        assert read(archives, "a.mp4") == b"a"
    for pattern in ("*.catalog", "*", "*.index"):
        for file in cache.glob(pattern):
            file.write_bytes(b"damaged" * 99)
        if pattern == "*.index":  # in the middle of a run, a read notices, and the run tries again
            with pytest.raises(OSError, match="the archive index") as raised:
                read(archives, "a.mp4")
            assert fault_of(raised.value) == "passing"
        assert read(Archives(path), "a.mp4") == b"a"


def without_rows(file):
    """Leave the file as a reader finds it before its writer has committed."""
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("DELETE FROM about")
        database.execute("DELETE FROM members")


@pytest.mark.parametrize("pattern", ["*.index", "*.catalog", "*"])
@pytest.mark.parametrize("spoil", [lambda file: file.write_bytes(b""), without_rows], ids=["empty", "half-written"])
def test_an_index_that_was_not_written_to_its_end_is_made_again(tmp_path, cache, pattern, spoil):
    path = pack(tmp_path / "a.tar.gz", {"a.mp4": b"a"})
    Archives(path)
    for file in cache.glob(pattern):
        if file.suffix != ".lock":
            spoil(file)
    if pattern == "*.index":
        next(cache.glob("*.catalog")).unlink()
    assert read(Archives(path), "a.mp4") == b"a"


@pytest.mark.parametrize("locks", ["within a node", "refused"])
@pytest.mark.parametrize("second", ["finishes", "is killed"])
def test_two_nodes_index_one_archive_without_a_common_lock(tmp_path, cache, monkeypatch, locks, second):
    files = {f"{number}.mp4": b"%d" % number for number in range(100)}
    path, forks = pack(tmp_path / "a.tar", files), multiprocessing.get_context("fork")
    writing, may_go_on = [forks.Event(), forks.Event()], [forks.Event(), forks.Event()]
    rows_of = indexing._members

    def flock(*_):
        if locks == "refused":
            raise OSError(errno.ENOLCK, "No locks available")

    def finds_all():
        archives = Archives(path)
        assert {name: read(archives, name) for name in files} == files

    def node(number):
        def pausing(listing):
            writing[number].set()
            may_go_on[number].wait()
            return rows_of(listing)

        indexing._members = pausing
        finds_all()

    monkeypatch.setattr(fcntl, "flock", flock)
    nodes = [forks.Process(target=node, args=(number,), daemon=True) for number in range(2)]
    for process, has_begun in zip(nodes, writing, strict=True):  # both are in the middle of writing the index
        process.start()
        while not has_begun.wait(0.01):
            assert process.is_alive()
    if second == "is killed":
        nodes[1].kill()
    for number in range(1 if second == "is killed" else 2):
        may_go_on[number].set()
        nodes[number].join()
        assert nodes[number].exitcode == 0
    finds_all()
    assert not list(cache.glob("*.part"))


def test_what_is_no_archive_or_cannot_be_indexed_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.zip").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "b.gz").write_bytes(gzip.compress(b"{}"))
    assert all("is not a zip, tar or tar.gz file" in flaw for flaw in Archives(tmp_path / "*.*").flaws)
    assert len(Archives(tmp_path / "*.*").flaws) == 2
    for pattern in (tmp_path / "*.tar", tmp_path):
        with pytest.raises(SettingsError, match="matches no file"):
            Archives(pattern)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a.zip"))
    with pytest.raises(SettingsError, match="set XDG_CACHE_HOME"):
        Archives(tmp_path / "b.gz")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.endswith(".zip")])
def test_a_flipped_bit_in_a_zip_member_never_gives_other_frames(tmp_path, clip, kind):
    sound = pack(tmp_path / kind, {"a.mp4": clip, "b.mp4": clip})
    expected, data, rng = (
        read_video("a.mp4", num_frames=8, video_archives=sound).data,
        sound.read_bytes(),
        random.Random(0),
    )
    for number in range(6):
        flipped = bytearray(data)
        flipped[rng.randrange(200, len(data) // 2 - 300)] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{number}.zip").write_bytes(flipped)
        with pytest.raises(VideoError) as caught:
            read_video("a.mp4", num_frames=8, video_archives=path)
        assert caught.value.fault == "file"
    np.testing.assert_array_equal(read_video("b.mp4", num_frames=8, video_archives=path).data, expected)


def test_a_large_member_is_checked_once_and_not_to_count_its_frames(tmp_path, clip, monkeypatch):
    checked, check = [], zip_format.check_member
    monkeypatch.setattr(members, "_SMALL_BYTES", 100)
    monkeypatch.setattr(zip_format, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(zip_format, "check_member", lambda *args: checked.append(check(*args)))
    archive = pack(tmp_path / "streamed.zip", {"a.mp4": clip})
    probe_video("a.mp4", video_archives=archive)
    assert not checked
    for _ in range(2):
        read_video("a.mp4", num_frames=2, video_archives=archive)
    assert len(checked) == 1


def test_the_later_of_two_members_of_one_name_wins_as_in_tar(tmp_path):
    archive = pack(tmp_path / "a.tar", {"frames/1.jpg": b"old", "frames/2.jpg": b"kept"})
    with tarfile.open(archive, "a") as tar:
        member = tarfile.TarInfo("frames/1.jpg")
        member.size = 5
        tar.addfile(member, io.BytesIO(b"newer"))
    archives = Archives(archive)
    assert read(archives, "frames/1.jpg") == b"newer"
    assert sorted(file.identity()[1] for file in archives.find("frames").files()) == [4, 5]


@pytest.mark.parametrize("has_field", [True, False])
def test_a_zip_from_chinese_windows_is_read_by_its_unicode_field_or_by_a_setting(tmp_path, has_field):
    name = "视频/乗.mp4"  # in GBK, the last character ends in the byte of a backslash
    path = zip_in_gbk(tmp_path / "a.zip", name, b"video", has_field)
    settings = {"video_archives": str(path)}
    if not has_field:
        with pytest.raises(FileNotFoundError, match="set video_archive_encoding"):
            read(Archives(path), name)
        settings["video_archive_encoding"] = "GBK"
    assert ReadingSession(Settings.load(settings)).archived.file_or_itself(name).read() == b"video"
