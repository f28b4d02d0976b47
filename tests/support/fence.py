"""Keeps a client that was pointed at a test's server from reaching any other."""

import socket
import sys

HOST = "127.0.0.1"
REFUSED = "The test's fence refused"


class Fence:
    """While it stands, Python's sockets reach only `ports` of the loopback address, and look up no name. Forks
    inherit it. Sockets of C code, such as FFmpeg's and gloo's, pass."""

    def __init__(self, patch, *ports):
        """`patch` is a `pytest.MonkeyPatch`, whose undoing ends the fence."""
        self.ports = set(ports)
        self.refused = []  # since clients swallow errors
        for name in ("connect", "connect_ex"):
            patch.setattr(socket.socket, name, self._connecting(getattr(socket.socket, name)))
        for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
            patch.setattr(socket, name, self._looking_up(getattr(socket, name)))

    def _connecting(self, connect):
        def guarded(sock, address):
            if sock.family != socket.AF_UNIX and not (address[0] == HOST and address[1] in self.ports):
                self._refuse(address)
            return connect(sock, address)

        return guarded

    def _looking_up(self, look_up):
        def guarded(host, *args, **kwargs):
            if host != HOST:
                self._refuse(host)
            return look_up(host, *args, **kwargs)

        return guarded

    def _refuse(self, place):
        self.refused.append(place)
        print(f"{REFUSED} {place}", file=sys.stderr, flush=True)
        raise PermissionError(f"{REFUSED} {place}")
