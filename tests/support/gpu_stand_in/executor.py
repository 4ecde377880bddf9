"""The stand-in's GPU: checks each launch against its code object, and runs it.

    python executor.py FOLDER

It serves FOLDER/socket, and appends what it refuses to FOLDER/refusals. `run_tank.py` leaves in FOLDER the
source of each code object, since the interpreter runs that and not the machine code.
A file FOLDER/"broken KERNEL" makes the launches of that kernel do nothing.
"""

import ctypes
import hashlib
import mmap
import os
import pickle
import socketserver
import struct
import sys
import traceback
from pathlib import Path

import code_objects
import numpy as np

if os.environ.get("TANK_TINYGRAD"):
    from emulator import execute
else:
    from interpreter import execute

FOLDER = Path(sys.argv[1])
MOST_ARGUMENTS = 80


class Client(socketserver.StreamRequestHandler):
    """One process that loaded the stand-in. driver.h has the layouts."""

    def handle(self):
        with open("/proc/{}/fd/{}".format(*struct.unpack("2q", self.rfile.read(16))), "r+b") as file:
            self.memory = mmap.mmap(file.fileno(), 0)
        self.functions = []
        while header := self.rfile.read(16):
            kind, size = struct.unpack("2q", header)
            question, words = self.rfile.read(size), 1 if kind else 4 + MOST_ARGUMENTS
            try:
                answer = self.launch(question) if kind else self.load(question)
            except Exception:
                with open(FOLDER / "refusals", "a") as log:
                    traceback.print_exc(file=log)
                answer = [-1]
            self.wfile.write(struct.pack(f"{words}q", *answer, *[0] * (words - len(answer))))

    def load(self, code):
        loaded = pickle.loads((FOLDER / hashlib.sha256(code).hexdigest()).read_bytes())
        loaded.declared = declared = code_objects.read(code)
        self.functions.append(loaded)
        return [
            len(self.functions) - 1,
            declared.static_shared,
            48 << 10,
            len(declared.sizes),
            *declared.sizes,
        ]

    def launch(self, question):
        number, *words, gpu = struct.unpack(f"{10 + MOST_ARGUMENTS}q", question)
        loaded, grid, block, (shared, allowed) = self.functions[number], words[:3], words[3:6], words[6:8]
        name, declared, kinds = loaded.kernel.source, loaded.declared, list(loaded.signature.values())
        # Triton appends scratch pointers, which are never read.
        sizes = [8 if kind[0] == "*" else 4 for kind in kinds]
        assert declared.sizes[: len(sizes)] == sizes, f"{name} declares the arguments {declared.sizes}"
        assert loaded.scratch_bytes == 0, f"{name} uses its scratch pointers"
        assert loaded.passed == len(declared.sizes), f"{name} is passed {loaded.passed} arguments"
        assert block == [declared.threads, 1, 1], f"{name} needs {declared.threads} threads, and got {block}"
        assert min(grid) > 0 and max(grid[1:]) < 2**16 and grid[0] * block[0] < 2**32, (
            f"{name} has the grid {grid}"
        )
        has = declared.static_shared + shared
        assert loaded.shared <= has, (
            f"{name} needs {loaded.shared} bytes of shared memory (LDS), and has {has}"
        )
        assert shared <= allowed, f"{name} was not allowed its shared memory"

        theirs, count = struct.unpack_from("2q", self.memory)
        blocks = np.frombuffer(self.memory, np.int64, 3 * count, 16).reshape(-1, 3).tolist()
        shift = ctypes.addressof(ctypes.c_char.from_buffer(self.memory)) - theirs
        values, allocations = words[8:][: len(kinds)], []
        for i, (key, kind) in enumerate(loaded.signature.items()):
            if kind[0] == "*":
                owners = [
                    (at + shift, at + shift + size)
                    for at, size, owner in blocks
                    if 0 <= values[i] - at < size and owner in (0, gpu)
                ]
                assert owners, f"{key} of {name} points to no allocation that its GPU can reach"
                assert values[i] % 16 == 0, f"{key} of {name} is not aligned as Triton was promised"
                values[i], allocations = values[i] + shift, allocations + owners
        if not (FOLDER / f"broken {name}").exists():
            execute(loaded, tuple(grid), values, allocations)
        with open(FOLDER / "launches", "a") as log:
            print(name, file=log)
        return [0]


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


with Server(str(FOLDER / "socket"), Client) as server:
    print("ready", flush=True)
    server.serve_forever()
