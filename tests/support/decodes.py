"""Counts the decodes of a program and of all its workers, without a change to the program."""

import os
import subprocess
import sys
from pathlib import Path

_SITE = """
import os, time, trainfeed_hook

def watch(module):
    read = module.Video.read

    def counted(video, *args):
        with open({log!r}, "a") as log:
            print(os.path.basename(video.source.name), file=log)
        time.sleep({seconds})  # so that other workers ask for the same frames meanwhile
        return read(video, *args)

    module.Video.read = counted

trainfeed_hook.when_imported("trainfeed.video.open_video", watch)
"""


class Decodes:
    def __init__(self, folder, *paths, seconds=0.0):
        self.folder, self._log = folder, folder / "decodes.txt"
        (site := folder / "site").mkdir()
        (site / "sitecustomize.py").write_text(_SITE.format(log=str(self._log), seconds=seconds))
        self._log.touch()
        self.path = os.pathsep.join([str(site), os.environ["PYTHONPATH"], *map(str, paths)])

    def python(self, *arguments, **variables):
        """Run Python in the folder, and return what it printed."""
        environment = {**os.environ, "PYTHONPATH": self.path, **variables}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
        return done.stdout

    def videos(self):
        return sorted(self._log.read_text().split())


def package_of_stack(stack, name, folder):
    """Return a folder that holds only one package of another stack, or None if that stack is not installed."""
    found = next(Path(sys.prefix).parent.glob(f"{stack}/lib/*/site-packages/{name}"), None)
    if found:
        folder.mkdir()
        (folder / name).symlink_to(found)
    return found and folder
