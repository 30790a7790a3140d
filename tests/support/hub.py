"""A Hugging Face Hub on loopback, with one model and the faults that a test asks for."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "someone/model"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.head = {}, None
        self.outages = Counter()  # downloads of each file that will still get 503
        self.claimed_sizes = {}
        self.downloads = []
        self.status = 200  # of every reply; None never answers
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def commit(self, files):
        self.head = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.head] = files
        return self.head

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].split("/")
        if hub.status is None:
            hub.closing.wait()
        elif hub.status != 200:
            self._reply(hub.status)
        elif MODEL not in self.path:
            self._reply(404, {"X-Error-Code": "RepoNotFound"})
        elif parts[1] == "api":
            self._describe(parts[6] if len(parts) > 6 else "main")
        else:
            self._send_file(parts[4], "/".join(parts[5:]))

    do_HEAD = do_GET

    def _describe(self, revision):
        commit = self.server.head if revision == "main" else revision
        if commit not in self.server.commits:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        siblings = [{"rfilename": name} for name in self.server.commits[commit]]
        return self._reply(200, body=json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode())

    def _send_file(self, commit, name):
        hub, headers = self.server, {"X-Repo-Commit": commit}
        if (content := hub.commits[commit].get(name)) is None:
            return self._reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.downloads.append(name)
            if hub.outages[name]:
                hub.outages[name] -= 1
                return self._reply(503)
        size = hub.claimed_sizes.get(name, len(content))
        headers |= {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Linked-Size": size}
        return self._reply(200, headers, content)

    def _reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
