"""A mock of Anthropic's, OpenAI's and Google's model APIs on port 443, until its input closes.

The model calls the agent's shell tool with the command in argv[1], and then says argv[2]. Each request, and each
message on a WebSocket, is a line of JSON in ./requests.
"""

import base64
import hashlib
import http.server
import json
import socket
import ssl
import struct
import sys
import threading

COMMAND, LAST_WORDS = sys.argv[1:]
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455, section 1.3.

requests = open("requests", "w", buffering=1)  # noqa: SIM115 (it lasts as long as the server)
lock = threading.Lock()


def anthropic(request):
    tool = next((tool["name"] for tool in request.get("tools", []) if tool["name"].lower() == "bash"), None)
    if tool and '"tool_result"' not in json.dumps(request["messages"]):
        block, stop = {"type": "tool_use", "id": "toolu_1", "name": tool, "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": COMMAND, "description": "Look"})}
    else:
        block, stop, delta = {"type": "text", "text": ""}, "end_turn", {"type": "text_delta", "text": LAST_WORDS}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": request["model"], "content": []}
    return [
        {"type": "message_start", "message": {**message, "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


def openai(request):
    if request.get("generate") is False:  # Codex warms the connection up.
        items = []
    elif any(item.get("type") == "function_call_output" for item in request["input"]):
        items = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": LAST_WORDS}]}]
    else:
        arguments = json.dumps({"cmd": COMMAND})
        items = [{"type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": arguments}]
    return [
        {"type": "response.created", "response": {"id": "resp_1"}},
        *({"type": "response.output_item.done", "item": item} for item in items),
        {"type": "response.completed", "response": {"id": "resp_1"}},
    ]


def google(request):
    has_tool = "run_shell_command" in json.dumps(request.get("tools"))
    if has_tool and '"functionResponse"' not in json.dumps(request["contents"]):
        part = {"functionCall": {"name": "run_shell_command", "args": {"command": COMMAND}}}
    else:
        part = {"text": LAST_WORDS}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


MODELS = {"/v1/messages": anthropic, "/v1/responses": openai, ":streamGenerateContent": google}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def note(self, body):
        headers = {name.lower(): value for name, value in self.headers.items()}
        with lock:
            print(json.dumps({"path": self.path, "headers": headers, "body": body}), file=requests)

    def answer(self, status, kind, body):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.note("")
        self.answer(200, "application/json", b"")

    def do_GET(self):
        self.note("")
        if self.headers.get("Upgrade") == "websocket":
            self.serve_websocket()
        else:
            self.answer(200 if self.path.endswith("/hello") else 404, "application/json", b"{}")

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:-2]
            if size == 0:
                break
        self.note(body.decode(errors="replace"))
        model = next((model for end, model in MODELS.items() if self.path.partition("?")[0].endswith(end)), None)
        if model is None:
            self.answer(404, "application/json", b"{}")
            return
        events = [
            (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
            for event in model(json.loads(body))
        ]
        self.answer(200, "text/event-stream", "".join(events).encode())

    def serve_websocket(self):
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        self.close_connection = True
        while (message := self.read_text_frame()) is not None:
            self.note(message)
            for event in openai(json.loads(message)):
                text = json.dumps(event).encode()
                length = bytes([len(text)]) if len(text) < 126 else struct.pack("!BH", 126, len(text))
                self.wfile.write(b"\x81" + length + text)

    def read_text_frame(self):
        head = self.rfile.read(2)
        if head[:1] != b"\x81":
            return None
        size = head[1] & 127
        if size >= 126:
            size = int.from_bytes(self.rfile.read(2 if size == 126 else 8), "big")
        mask = self.rfile.read(4)
        return bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size))).decode()

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6

    def server_bind(self):
        self.socket.bind(self.server_address)  # The inherited one also looks up the machine's name.


server = Server(("::", 443), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.pem", "server.key")
server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
threading.Thread(target=server.serve_forever, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
