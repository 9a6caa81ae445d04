"""Stands in for llama-server. It answers with token 5, and only with drafts is it quick."""

import argparse
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send({"status": "ok", "build_info": "mock"})

    def do_POST(self):
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["n_predict"]
        accepted = count // 2 if "--spec-type" in sys.argv else 0
        timings = {"predicted_ms": (count - accepted) / 1000, "draft_n_accepted": accepted}
        self._send({"tokens": [5] * count, "timings": timings})

    def _send(self, answer):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--model", "--host", "--port"):
        parser.add_argument(flag)
    arguments, _ = parser.parse_known_args()
    if features := os.environ["MOCK_FEATURES"].split():
        listed = "".join(f"{feature} = 1 | " for feature in features)
        print(f"system_info: n_threads = 2 / 2 | CPU : {listed}", file=sys.stderr)
    if not Path(arguments.model).exists():
        sys.exit("failed to load the model")
    HTTPServer((arguments.host, int(arguments.port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
