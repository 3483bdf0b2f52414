"""A TCP relay on loopback in front of a test's own server, which breaks or alters what it passes on."""

import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from select import select


@dataclass
class Relay:
    """`alter` takes the last request's head, the bytes of its answer so far and a further chunk.

    It returns what to pass on, or None to drop the connection.
    """

    url: str
    alter: object = lambda request, offset, chunk: chunk
    requests: list = field(default_factory=list)


@contextmanager
def relaying(url):
    def pump(caller):
        with caller, socket.create_connection((url.host, url.port)) as server, suppress(OSError):
            request, offset = b"", 0
            while chunk := (source := select([caller, server], [], [])[0][0]).recv(4096):
                if source is caller:
                    if chunk.startswith((b"GET /", b"POST /")):
                        request, offset = chunk.partition(b"\r\n\r\n")[0], 0
                        relay.requests.append(request)
                    server.sendall(chunk)
                elif (passed := relay.alter(request, offset, chunk)) is None:
                    return
                else:
                    caller.sendall(passed)
                    offset += len(chunk)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=pump, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = Relay(f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=accept)
        thread.start()
        try:
            yield relay
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
