"""A server of the real page whose chat answers the test writes, one event at a time."""

import contextlib
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from octavo.web.page import render

WAIT_SECONDS = 30


class Reply:
    """The response to one chat request. Nothing is sent until the test says what."""

    def __init__(self, body, model, connection):
        self.body, self._model, self._connection = body, model, connection
        self._begun, self.ended = False, threading.Event()

    @property
    def messages(self):
        return [(message["role"], message["content"]) for message in self.body["messages"]]

    def say(self, text, field="content"):
        return self._chunk({"delta": {field: text}})

    def finish(self, text=""):
        self.say(text)._chunk({"delta": {}, "finish_reason": "stop"})._write("data: [DONE]").drop()
        return self

    def keep_alive(self):
        return self._write(": keep-alive")

    def fail(self, message, code=None):
        """Ends the stream with an error event."""
        self._write(f"data: {json.dumps({'error': {'message': message, 'code': code}})}").drop()

    def refuse(self, status, message):
        self._connection.respond(status, json.dumps({"error": {"message": message}}))
        self.drop()

    def drop(self):
        self.ended.set()

    def _chunk(self, choice):
        chunk = {"id": "chatcmpl-1", "model": self._model, "choices": [choice]}
        return self._write(f"data: {json.dumps(chunk)}")

    def _write(self, event):
        if not self._begun:
            self._connection.respond(200, "", "text/event-stream")
            self._begun = True
        self._connection.wfile.write(f"{event}\n\n".encode())
        return self


class _Connection(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/":
            page = render()
            self.respond(200, page.html, "text/html; charset=utf-8", page.headers)
        elif self.path == "/v1/models":
            cards = [{"id": name, "input_modalities": ["image"]} for name in self.server.models]
            self.respond(200, json.dumps({"data": cards}))
        else:
            self.respond(404, "{}")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        models = self.server.models
        reply = Reply(body, body["model"] if body["model"] in models else models[0], self)
        self.server.replies.append(reply)
        self.server.unanswered.put(reply)
        reply.ended.wait(WAIT_SECONDS)

    def respond(self, status, text, kind="application/json", headers=None):
        self.send_response(status)
        for name, value in {"Content-Type": kind, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the page may be gone
            super().handle()

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.models, self.replies, self.unanswered = ["first"], [], queue.Queue()

    def reply(self):
        """Waits for the next chat request."""
        return self.unanswered.get(timeout=WAIT_SECONDS)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        for reply in self.replies:
            reply.drop()
        self.shutdown()
        self.server_close()
