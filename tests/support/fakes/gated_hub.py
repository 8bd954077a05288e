"""A Hub on which every model is gated. It is also run in a pod, with the port as its argument."""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


class Gate(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Gate).serve_forever()
