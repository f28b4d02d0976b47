"""Keeps the processes that runs are forked from. Each has imported one framework, which takes about 15 s.

Importing ms-swift or DeepSpeed changes every Trainer, so each set of packages needs a server of its own.
"""

import json
import multiprocessing
import os
from multiprocessing import forkserver

_MOST_SERVERS = 3  # each holds about 1 GB
_servers = {}  # the one that was used last is at the end


def context_for(framework, side_packages):
    """Return a multiprocessing context whose next processes have this framework and these packages imported."""
    folders = json.dumps(list(map(str, side_packages)))
    os.environ.update(LAB_FRAMEWORK=framework, LAB_SIDE_PACKAGES=folders)  # `support.entry` reads them
    server = _servers.pop((framework, folders), None) or forkserver.ForkServer()
    server.set_forkserver_preload(["support.entry"])
    _servers[framework, folders] = server
    if len(_servers) > _MOST_SERVERS:
        _servers.pop(next(iter(_servers)))._stop()
    forkserver.connect_to_new_process = server.connect_to_new_process
    return multiprocessing.get_context("forkserver")
