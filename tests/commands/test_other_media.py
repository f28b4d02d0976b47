"""Each framework's own loaders of images and audio, with our hooks around them."""

import errno
import wave
from importlib.util import find_spec

import pytest
from PIL import Image
from support.lab import FRAMEWORKS

from trainfeed import Settings
from trainfeed.reading.media_files import MediaError
from trainfeed.rows.row_errors import event_for_error, is_a_bad_row

pytestmark = pytest.mark.contract


@pytest.fixture(params=FRAMEWORKS)
def name(request):
    return request.param


@pytest.fixture
def read(name):
    """Return the framework's function that loads a path, for each kind of media."""
    if name == "swift":
        from swift_ext.modules import swift_module
        from swift_ext.patches import SwiftSession

        SwiftSession(Settings.load()).open()
        return {
            "image": swift_module("vision").load_image,
            "audio": lambda path: swift_module("vision").load_audio(path, 16000),
        }
    from llamafactory.data.mm_plugin import BasePlugin

    from llamafactory_ext.patches import LlamaFactorySession

    LlamaFactorySession(Settings.load()).open()
    plugin, limits = BasePlugin("<i>", None, "<a>"), {"image_max_pixels": 9999, "image_min_pixels": 1}
    return {
        "image": lambda path: plugin._regularize_images([path], **limits)["images"][0],
        "audio": lambda path: plugin._regularize_audios([path], sampling_rate=16000)["audios"][0],
    }


def event_of(read, path):
    with pytest.raises(MediaError) as caught:
        read(str(path))
    assert is_a_bad_row(caught.value)
    return event_for_error(0, "skipped", caught.value)


def needs_an_audio_decoder(name):
    if name == "swift":
        pytest.importorskip("librosa")
    elif not find_spec("torchcodec"):
        pytest.skip("torchaudio decodes with torchcodec")
    else:
        try:
            import torchcodec.decoders  # noqa: F401
        except (RuntimeError, OSError):
            pytest.skip("torchcodec needs FFmpeg's libraries")


def test_missing_audio_is_a_bad_row_that_names_the_file(read, tmp_path):
    event = event_of(read["audio"], gone := tmp_path / "gone.wav")
    assert event.why == f"unreadable audio: Cannot read audio {str(gone)!r}: No such file or directory"
    assert (event.media, event.fault, event.bad) == (str(gone), "absent", True)


@pytest.mark.slow  # librosa compiles its code on first use
def test_valid_audio_is_read_and_corrupt_audio_is_the_files_fault(name, read, tmp_path):
    needs_an_audio_decoder(name)
    with wave.open(str(path := tmp_path / "a.wav"), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(b"\0\x40" * 800)
    assert read["audio"](str(path)).tolist() == [0.5] * 800
    path.write_text("<html>")
    event = event_of(read["audio"], path)
    assert (event.reason, event.media, event.fault) == ("unreadable audio", str(path), "file")


def test_an_image_is_read_again_after_a_transient_error(read, tmp_path, monkeypatch):
    Image.new("RGB", (8, 6)).save(path := tmp_path / "a.png")
    faults, stock = [OSError(errno.EIO, "Input/output error")] * 2, Image.open

    def flaky(file):
        if faults:
            raise faults.pop()
        return stock(file)

    monkeypatch.setattr(Image, "open", flaky)
    assert read["image"](str(path)).size == (8, 6)
    assert not faults
