"""An OpenAI-compatible server on loopback, whose answers and faults a test chooses."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(server.delay)
        with server.lock:
            server.open -= 1
        prompt = body.get("prompt") or body["messages"][0]["content"]
        if fault := server.fault(prompt):
            return self.reply(*fault)
        if body.get("n", 1) > 1 and server.n == "refuse":
            return self.reply(400, {"error": "n must be 1"})
        text = server.answer(prompt, body["seed"])
        choice = {"text": text, "message": {"content": text}, "finish_reason": "stop"}
        count = 1 if server.n == "ignore" else body.get("n", 1)
        content = {"choices": [choice] * count, "usage": {"completion_tokens": 5 * count}}
        llama_cpp = {"usage": {"completion_tokens": 5}, "timings": {"predicted_n": 5}}
        self.reply(200, content | llama_cpp if server.n == "undercount" else content)

    def reply(self, status, content, headers=()):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # a client that finds the queue full waits a second


@contextmanager
def mock_server(answer, n="honour", fault=lambda _: None, delay=0, models=("tiny",)):
    with Server(("127.0.0.1", 0), Handler) as server:
        vars(server).update(n=n, fault=fault, delay=delay, models=models, bodies=[], open=0)
        server.answer, server.most_open, server.lock = answer, 0, threading.Lock()
        server.handle_error = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:  # left running, its thread would spin on the closed socket and slow every test
            server.shutdown()
