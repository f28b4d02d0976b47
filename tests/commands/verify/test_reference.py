"""The run that takes stock's place where stock cannot read the data."""

from trainfeed.commands.verify.in_run import without_optimizations
from trainfeed.settings import Settings


def test_it_finds_the_same_videos_with_every_optimization_off():
    where = {"video_archives": ("clips.zip",), "video_archive_encoding": "gbk"}
    plain = without_optimizations(Settings(video_sampling="fast", video_cache_dir="cache", **where))
    assert plain == Settings(light_batches=False, **where)
