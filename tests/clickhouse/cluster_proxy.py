"""Stands in for Keeper, which chdb cannot run, in front of shards that have one replica each.

Usage: cluster_proxy.py SHARD_PORT... PORT. Exits when standard input closes.

A request goes to the first shard. `ON CLUSTER` statements, and inserts into the tables that are replicated to every
server, go to all shards. `Replicated` engines become their local forms.
"""

import re
import sys
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ON_CLUSTER = re.compile(rb" ON CLUSTER `\w+`")
REPLICATED_ENGINE = re.compile(rb"ENGINE = Replicated(\w+)\('[^']*', '[^']*'(?:, )?")
REPLICATED_INSERT = re.compile(rb"INSERT INTO \S+\.`nightload_(commits|leases)`")
FRAMING_HEADERS = {"connection", "content-length", "transfer-encoding"}

*SHARD_PORTS, PORT = map(int, sys.argv[1:])
# Replicas must receive competing inserts in the same order.
BROADCAST_LOCK = threading.Lock()


def remove_replication(sql: bytes) -> bytes:
    sql = ON_CLUSTER.sub(b"", sql)
    sql = REPLICATED_ENGINE.sub(rb"ENGINE = \1(", sql)
    return sql.replace(b" replicated_deduplication_window", b" non_replicated_deduplication_window")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self) -> bytes:
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        body = bytearray()
        while chunk_size := int(self.rfile.readline(), 16):
            body += self.rfile.read(chunk_size)
            self.rfile.readline()
        self.rfile.readline()
        return bytes(body)

    def forward_request(self, port: int, path: str, body: bytes) -> tuple[int, bytes]:
        headers = {name: value for name, value in self.headers.items() if name.lower() not in FRAMING_HEADERS}
        connection = HTTPConnection("127.0.0.1", port)
        try:
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def broadcast_request(self, sql: bytes) -> tuple[int, bytes]:
        """Returns the first failure, or else the last response."""
        # A session exists only on the first shard.
        path = re.sub(r"(?<=[?&])session_(id|check|timeout)=[^&]*&?", "", self.path)
        with BROADCAST_LOCK:
            responses = [self.forward_request(port, path, sql) for port in reversed(SHARD_PORTS)]
        return next((response for response in responses if response[0] != 200), responses[-1])

    def do_POST(self) -> None:
        body = self.read_body()
        if ON_CLUSTER.search(body) or REPLICATED_INSERT.match(body):
            status, reply = self.broadcast_request(remove_replication(body))
        else:
            status, reply = self.forward_request(SHARD_PORTS[0], self.path, body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, format: str, *args: object) -> None:
        pass


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()


if __name__ == "__main__":
    main()
