"""Giving a running sandbox more paths and hosts."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sandboxd import Sandbox


class Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")


def test_a_process_that_runs_sees_a_new_path(socket, tmp_path, tmp_path_factory):
    data, out = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("out")
    (data / "file").write_text("dummy")
    with Sandbox(tmp_path, socket=socket) as box:
        assert not box.exists(data / "file")
        process = box.start(["sh", "-c", 'read line; cp "$0"/file "$1"', data, out], open_stdin=True)
        box.widen(read=[data], write=[out])
        process.write("\n")
        assert process.wait().exit_code == 0
        assert (out / "file").read_text() == "dummy"
        with pytest.raises(TypeError, match="takes a list"):
            box.widen(read=str(data))


def test_a_sandbox_with_no_network_gets_a_host(socket, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hello) as server, Sandbox(tmp_path, socket=socket) as box:
        threading.Thread(target=server.handle_request, daemon=True).start()
        host = f"web.test:{server.server_port}"
        assert box.enforced["network"] == "none"
        box.widen(allow=[host], hosts={"web.test": "127.0.0.1"})
        assert box.enforced["network"] == "allowlist"
        assert box.run(f"curl -sS http://{host}/").stdout == "hello"
