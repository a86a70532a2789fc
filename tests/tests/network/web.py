"""Serves ./site over HTTP and HTTPS until its input closes, and notes each request's Host in ./requests."""

import http.server
import socket
import ssl
import sys
import threading

requests = open("requests", "w", buffering=1)  # noqa: SIM115 (it lasts as long as the server)


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, *arguments):
        super().__init__(*arguments, directory="site")

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        print(self.headers["Host"], file=requests)
        path, _, query = self.path.partition("?")
        if path == "/redirect":
            self.answer(302, Location=query or self.path)
        elif path == "/address":
            self.answer(200, self.connection.getsockname()[0].removeprefix("::ffff:").encode())
        elif path == "/silent":
            self.rfile.read()
        elif path == "/endless":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while True:
                self.wfile.write(b"x" * 4096)
        else:
            super().do_GET()

    def do_POST(self):
        size = int(self.headers.get("Content-Length", 0))
        self.rfile.read(size)
        while "Transfer-Encoding" in self.headers:
            chunk = int(self.rfile.readline(), 16)
            size += len(self.rfile.read(chunk + 2)) - 2
            if chunk == 0:
                break
        self.answer(200, b"%d\n" % size)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6

    def server_bind(self):
        self.socket.bind(self.server_address)  # The inherited one also looks up the machine's name.

    def handle_error(self, *_):
        pass  # The tests cut connections on purpose.


plain, secure = Server(("::", 80), Handler), Server(("::", 443), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.pem", "server.key")
secure.socket = context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
for server in plain, secure:
    threading.Thread(target=server.serve_forever, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
