"""One address for a Redis primary and its replica, as a managed Redis has."""

import contextlib
import socket
import threading

from tests.support.server import eventually


class OneAddress(contextlib.AbstractContextManager):
    """New connections reach the present primary. Open ones stay where they are."""

    def __init__(self, primary, replica):
        self._servers = [primary, replica]  # clusters that have only a Redis
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        self._follow()
        threading.Thread(target=self._accept, daemon=True).start()

    def fail_over(self):
        self._servers[0].redis.wait(1, 5000)
        self._servers.reverse()
        self._servers[0].redis.replicaof("NO", "ONE")
        self._follow()

    def _follow(self):
        primary, replica = self._servers
        primary.redis.config_set("repl-diskless-sync-delay", 0)
        replica.redis.replicaof("127.0.0.1", primary.ports["redis"])
        eventually(lambda: replica.redis.info("replication")["master_link_status"] == "up")

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._servers[0].ports["redis"]))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=_relay, args=ends, daemon=True).start()

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def _relay(source, target):
    with source, contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)
