"""A real S3 server on loopback, and a proxy in front of it that fails some requests."""

import http.client
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.test_utils import REPO

PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def find_weed():
    return shutil.which("weed", path=REPO / ".venv/seaweedfs/bin") or shutil.which("weed")


class Server:
    """SeaweedFS on free ports."""

    def __init__(self, weed, folder):
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
            ports = {name: held.getsockname()[1] for name, held in zip(PORTS, sockets, strict=True)}
        self.environment = {
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        flags = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64"
        flags += " -volume.max=64 -s3 -s3.port.iceberg=0"
        self.command = [weed, "server", f"-dir={folder}", *flags.split()]
        self.command += [f"-{name}={port}" for name, port in ports.items()]
        self.folder, self.port = folder, ports["s3.port"]

    def start(self):
        with (self.folder / "log").open("a") as log:
            environment = os.environ | self.environment
            self.process = subprocess.Popen(self.command, cwd=self.folder, env=environment, stderr=log)
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"SeaweedFS did not start: {(self.folder / 'log').read_text()[-2000:]}")

    def stop(self):
        self.process.kill()
        self.process.wait()


class FlakyProxy(ThreadingHTTPServer):
    """`fault()` is asked at each request: an HTTP status to fail with, "drop" to hang up, or None."""

    request_queue_size = 64

    def __init__(self, server: Server, fault: Callable[[], int | str | None]):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.fault = server.port, fault
        self.requests = []  # (method, path, fault)
        url = f"http://127.0.0.1:{self.server_port}"
        self.environment = server.environment | {"AWS_ENDPOINT_URL": url, "AWS_ENDPOINT_URL_S3": url}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # the client was killed
            super().handle()

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        fault = self.server.fault()
        self.server.requests.append((self.command, self.path, fault))
        if fault == "drop" or len(body) < length:
            self.close_connection = True
        elif fault:
            self.answer(fault, {"Content-Length": "0"}, b"")
        else:
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                content = response.read()
            headers = {"Content-Length": str(len(content))} | dict(response.getheaders())
            headers.pop("Transfer-Encoding", None)
            self.answer(response.status, headers, content)

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
