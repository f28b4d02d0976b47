"""An HTTP server on the loopback address, with the faults that real ones have."""

import http.server
import re
import threading
import time
import urllib.parse


class Server(http.server.ThreadingHTTPServer):
    """Serves `files`, by path. `/status/503` answers with that status, and `/stall` not until `release` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.ranges = True
        self.most_per_range = None
        self.states_length = True
        self.cut = lambda number: None  # the position in the file at which the nth request's connection is cut
        self.refuse = lambda number: None  # the status with which the nth request is refused
        self.refusal_headers = {}  # such as Retry-After
        self.redirect = lambda target: None  # the Location with which a request for this path and query is answered
        self.asked = []  # each request's time, and its path and query
        self.stall_s = None  # how long `/stall` waits at most
        self.headers_of = lambda data: {}  # such as an ETag
        self.requests = self.sent_bytes = 0
        self.authorizations = set()
        self.release = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Readers hang up whenever they seek."""

    def close(self):
        self.release.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, urllib.parse.unquote(self.path.partition("?")[0])
        server.authorizations.add(self.headers.get("Authorization"))
        cut, refusal = server.cut(server.requests), server.refuse(server.requests)
        server.requests += 1
        server.asked.append((time.monotonic(), self.path))
        if refusal:
            self._send_headers(refusal, server.refusal_headers)
        elif location := server.redirect(self.path):
            self._send_headers(302, {"Location": location})
        elif path == "/stall":
            server.release.wait(server.stall_s)
        elif path.startswith("/status/"):
            self.send_error(int(path.removeprefix("/status/")))
        elif path not in server.files:
            self.send_error(404)
        else:
            self._send(server.files[path], cut)

    def do_HEAD(self):
        self.do_GET()

    def _send_headers(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send(self, data, cut):
        asked = re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if self.server.ranges else None
        start, end = int(asked[1]) if asked else 0, len(data)
        if asked and start >= end:
            self.send_error(416)
            return
        self.send_response(206 if asked else 200)
        if asked:
            end = min(end, int(asked[2] or end) + 1, start + (self.server.most_per_range or end))
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(data)}")
        if self.server.states_length:
            self.send_header("Content-Length", str(end - start))
        for name, value in self.server.headers_of(data).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        self.server.sent_bytes += end - start
        self.wfile.write(data[start : end if cut is None or cut < start else min(cut, end)])
