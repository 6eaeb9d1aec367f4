"""Completions servers on loopback: the real `transformers serve`, and a stand-in with vLLM's replies."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from phasetrace.models.tokenization.detokenizer import StopStrings


@contextmanager
def transformers_serve(folder, log):
    """Its URL, and a way to kill it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    where = ["--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(folder), *where]
    with log.open("w") as stream:
        process = psutil.Popen(
            command, stdout=stream, stderr=subprocess.STDOUT, env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )

    def kill():
        for member in [process, *process.children(recursive=True)] if process.poll() is None else []:
            with suppress(psutil.Error):
                member.kill()
        process.wait()

    try:
        for _ in range(1800):
            assert process.poll() is None, log.read_text()
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1", kill
    finally:
        kill()


class StandInServer(ThreadingHTTPServer):
    """`interfere(number)` may give a status and a reply in place of the real ones. `bend` may change a real reply."""

    request_queue_size = 128

    def __init__(self, models):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models, self.url = models, f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies, self.keys, self.open, self.most_open = [], set(), 0, 0
        self.interfere, self.bend = lambda number: None, lambda reply: None
        self.counting, self.computing = threading.Lock(), threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, body):
        lm, settings = self.models[body["model"]], (body[name] for name in ("temperature", "max_tokens", "seed"))
        with self.computing:
            ((text,),) = lm.sample_from_ids([body["prompt"]], 1, *settings, stop=StopStrings(body["stop"]))
        by_string = text.finished and text.length == len(text.ids)
        choice = {"text": str(text), "finish_reason": "stop" if text.finished else "length"}
        reply = {"choices": [choice | {"stop_reason": body["stop"][0] if by_string else None}]}
        reply["usage"] = {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(text.ids)}
        self.bend(reply)
        return reply


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body["model"] not in server.models:
            return self.reply(404, {"error": {"message": "No such model."}})
        with server.counting:
            server.bodies.append(body)
            server.keys.add(self.headers["Authorization"])
            server.open, number = server.open + 1, len(server.bodies)
            server.most_open = max(server.most_open, server.open)
        outcome = server.interfere(number) or (200, server.answer(body))
        with server.counting:
            server.open -= 1
        self.reply(*outcome)

    def reply(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


# A program for --serve.
# It notes how it was started, has a worker as vLLM does, and answers w7. A folder's name can make it fail or hang.
ANSWERS_W7 = """
import json, os, subprocess, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer
notes, model, port, *_ = sys.argv[1:]
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
with open(notes, "a") as file:
    print(json.dumps({"model": model, "files": os.listdir(model), "pids": [os.getpid(), worker.pid]}), file=file)
if model.endswith("13"):
    sys.exit(f"No room for the model. Started with {sys.argv[4:]}")

class Handler(BaseHTTPRequestHandler):
    def reply(self, content, status=200):
        self.send_response(status), self.end_headers(), self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        self.reply({"data": [{"id": model}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(600 * model.endswith("99"))
        if len(body["stop"]) > 4:
            return self.reply({"error": "At most 4 stop strings."}, 400)
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": 4}
        self.reply({"choices": [{"text": "w7 w15 w8", "finish_reason": "stop"}], "usage": usage})

HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
"""
