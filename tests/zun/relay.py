"""Comes between `usher control` and a real API server, to delay, refuse or lose single requests."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

from tests.support.waiting import free_port


class Relay(ThreadingHTTPServer):
    """Each of `faults` handles one patch of a pod: `fault(send, body)` gives a status, or None to hang up."""

    def __init__(self, cluster):
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.cluster, self.faults = cluster, []
        self.news_of_holders = threading.Event()  # while clear, the watch of labelled pods falls behind
        self.news_of_holders.set()
        self.lists_of_holders = 0
        config = json.loads(cluster.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self.server_port}"}
        self.kubeconfig = cluster.folder / f"relay-{self.server_port}.kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.news_of_holders.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        relay = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.suppress(OSError), relay.cluster.api_as("admin").session as session:

            def send():
                headers = {"Content-Type": self.headers.get("Content-Type")}
                url = relay.cluster.url + self.path
                return session.request(self.command, url, data=body, headers=headers, stream=True, timeout=90)

            if self.command == "PATCH" and "/pods/" in self.path and relay.faults:
                answer = relay.faults.pop(0)(send, json.loads(body))
            else:
                answer = send()
            if isinstance(answer, requests.Response):
                self._pass_on(answer)
            elif answer:
                self.send_response(answer)
                self.end_headers()
                self.wfile.write(b'{"message": "the relay says no"}')

    def _pass_on(self, answer):
        is_of_holders = "labelSelector" in self.path and "overflow" in self.path
        is_watch = "watch=true" in self.path
        self.server.lists_of_holders += is_of_holders and not is_watch
        self.send_response(answer.status_code)
        self.end_headers()
        for chunk in answer.iter_content(None):
            if is_watch and is_of_holders:
                self.server.news_of_holders.wait()
            self.wfile.write(chunk)

    do_GET = do_POST = do_PUT = do_PATCH = relay  # noqa: N815

    def log_message(self, *_):
        pass
