"""A back end in another process, which runs tests/stress/backend_server.cc."""

import subprocess

from binding import ARGS, Library


class RemoteLibrary(Library):
    def __init__(self, command):
        self._allocations, self.emulator = [], None
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.simd_target = self._server.stdout.readline().decode().strip()

    def _send(self, name, address, size, data=b""):
        self._server.stdin.write(f"{name} {address} {size}\n".encode() + data)
        self._server.stdin.flush()

    def run(self, name, **fields):
        arguments = bytes(ARGS[name](**fields))
        self._send(name, 0, len(arguments), arguments)

    def allocate(self, size):
        self._send("allocate", 0, max(size, 1))
        self._allocations.append(int(self._server.stdout.readline()))
        return self._allocations[-1]

    def free_all(self):
        while self._allocations:
            self._send("free", self._allocations.pop(), 0)

    def write(self, address, array):
        self._send("write", address, array.nbytes, array.tobytes())

    def read(self, address, array):
        self._send("read", address, array.nbytes)
        assert self._server.stdout.readinto(array.reshape(-1)) == array.nbytes, "the server died"
