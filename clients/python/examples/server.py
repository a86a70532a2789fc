"""Starts a server in the background, follows its output, and reaches it from the host."""

import contextlib
import http.client

from sandboxd import Sandbox

with Sandbox(workspace=None) as box:
    box.write_text("index.html", "hello from the sandbox")
    with box.start("python3 -u -m http.server --bind 127.0.0.1 8000") as server:
        print(next(line for line in server.lines() if "Serving" in line))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", box.publish(8000))) as connection:
            connection.request("GET", "/")
            print(connection.getresponse().read().decode())
