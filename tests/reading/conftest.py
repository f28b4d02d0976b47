"""Servers of the tests' own. A test that uses one can reach no other."""

import hashlib
import sys
from contextlib import closing

import fsspec.config
import pytest
from support.fence import Fence
from support.s3 import S3, SIDE
from support.servers import Server


@pytest.fixture
def fence():
    with pytest.MonkeyPatch.context() as patch:
        fence = Fence(patch)
        yield fence
    assert not fence.refused


@pytest.fixture(scope="session")
def _s3():
    with closing(S3()) as server:
        yield server


@pytest.fixture
def s3(_s3, fence, monkeypatch):
    fence.ports.update(_s3.ports)
    for name, value in _s3.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": _s3.url})  # it has read the variables already
    monkeypatch.setattr(sys, "path", [*sys.path, str(SIDE)])
    _s3.reset()
    return _s3


@pytest.fixture
def web(fence):
    with closing(Server()) as server:
        fence.ports.add(server.server_port)
        server.headers_of = lambda data: {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        yield server
