"""A real S3 server, moto's, on the loopback address. A proxy before it counts bytes and adds faults."""

import http.client
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

SIDE = Path(__file__).parents[2] / ".venvs" / "side" / "s3"  # to be searched last
SECRET = "dummy-secret-key"
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
# Not `moto_server`, which imports every service that it finds in a request.
_SERVE = """
import sys
sys.path.append(sys.argv[1])
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
print(server.server_port, flush=True)
server.serve_forever()
"""


def find_the_client(note):
    """For `Lab.probe`, with `variables_for_a_run`."""
    import os
    import sys

    import pytest

    from support.fence import Fence
    from support.s3 import SIDE

    sys.path.append(str(SIDE))
    Fence(pytest.MonkeyPatch(), *map(int, os.environ["FENCE_PORTS"].split()))


class S3(http.server.ThreadingHTTPServer):
    """Has the bucket `videos`. `variables` point a client at it, and at nothing else."""

    def __init__(self):
        assert SIDE.exists(), "Run scripts/test once, to install the S3 client and server."
        super().__init__(("127.0.0.1", 0), _Proxy)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.variables = {
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "FSSPEC_S3": json.dumps({"endpoint_url": self.url}),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self._moto = subprocess.Popen(
            [sys.executable, "-c", _SERVE, SIDE],
            env={**os.environ, **self.variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.moto_port = int(self._moto.stdout.readline())
        self.ports = self.server_port, self.moto_port
        self.reset()
        self.ask("PUT", "/videos")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def variables_for_a_run(self, fence):
        """The run can reach only what its test can."""
        return {**self.variables, "FENCE_PORTS": " ".join(map(str, fence.ports))}

    def reset(self):
        self.fault = lambda number, method: None  # for the nth request: "cut", a status, or None
        self.latency_s = 0
        self.requests = self.gets = self.sent_bytes = 0
        self.counting = threading.Lock()

    def ask(self, method, path, body=None, headers=None):
        """Straight to the server. It checks no signature, but refuses private objects to those who have none."""
        connection = http.client.HTTPConnection("127.0.0.1", self.moto_port)
        connection.request(method, path, body, headers or {"Content-Type": "video/mp4", "Authorization": "dummy"})
        response = connection.getresponse()
        content = response.read()
        connection.close()
        return response, content

    def put(self, key, data):
        assert self.ask("PUT", f"/videos/{key}", data)[0].status == 200
        return f"s3://videos/{key}"

    def handle_error(self, *_):
        """Clients hang up."""

    def close(self):
        self.shutdown()
        self.server_close()
        self._moto.kill()
        self._moto.communicate()


class _Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        with server.counting:
            fault = server.fault(server.requests, self.command)
            server.requests += 1
        time.sleep(server.latency_s)
        if isinstance(fault, int):
            body = _SLOW_DOWN if fault == 503 else b""
            status, headers = fault, [("Content-Length", str(len(body)))]
        else:
            response, body = server.ask(self.command, self.path, headers=dict(self.headers))
            status, headers = response.status, response.getheaders()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with server.counting:
                server.gets += 1
                server.sent_bytes += len(body)
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        if fault == "cut":
            self.connection.shutdown(socket.SHUT_RDWR)
            self.close_connection = True

    do_HEAD = do_GET
