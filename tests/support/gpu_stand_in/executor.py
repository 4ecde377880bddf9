"""The stand-in's GPU: checks each launch against its code object, and runs it.

    python executor.py FOLDER

It serves FOLDER/socket, and appends what it refuses to FOLDER/refusals. `run_tank.py` leaves in FOLDER the
source of each of Triton's code objects, since the interpreter runs that and not the machine code. Any other
code object is taken for PTX from IREE, and `ptx.py` runs it.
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
import ptx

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
            question, words = self.rfile.read(size), 1 if kind == 1 else 4 + MOST_ARGUMENTS
            try:
                answer = (self.load, self.launch, self.look_up)[kind](question)
            except Exception:
                with open(FOLDER / "refusals", "a") as log:
                    traceback.print_exc(file=log)
                answer = [-1]
            self.wfile.write(struct.pack(f"{words}q", *answer, *[0] * (words - len(answer))))

    def load(self, code):
        source = FOLDER / hashlib.sha256(code).hexdigest()
        if not source.exists():
            return self.add(ptx.Module(code.decode()), 0, [])
        loaded = pickle.loads(source.read_bytes())
        loaded.declared = declared = code_objects.read(code)
        return self.add(loaded, declared.static_shared, declared.sizes)

    def look_up(self, question):
        """Triton's modules have one function each."""
        number, name = struct.unpack("q256s", question)
        module, name = self.functions[number], name.rstrip(b"\0").decode()
        if isinstance(module, ptx.Module):
            return self.add((module, name), 0, module.kernels[name].sizes)
        return self.add(module, module.declared.static_shared, module.declared.sizes)

    def add(self, function, static_shared, sizes):
        self.functions.append(function)
        return [len(self.functions) - 1, static_shared, 48 << 10, len(sizes), *sizes]

    def launch(self, question):
        number, *words, gpu = struct.unpack(f"{10 + MOST_ARGUMENTS}q", question)
        function, grid, block, (shared, allowed) = self.functions[number], words[:3], words[3:6], words[6:8]
        assert min(grid) > 0 and max(grid[1:]) < 2**16 and grid[0] * block[0] < 2**32, f"a grid is {grid}"
        assert shared <= allowed, "a kernel was not allowed its shared memory"
        run = self.run_ptx if isinstance(function, tuple) else self.run_triton
        name = run(function, grid, block, shared, words[8:], gpu)
        with open(FOLDER / "launches", "a") as log:
            print(name, file=log)
        return [0]

    def run_ptx(self, function, grid, block, shared, values, gpu):
        module, name = function
        pointers = {
            i: f"argument {i} of {name}" for i, size in enumerate(module.kernels[name].sizes) if size == 8
        }
        module.execute(name, [*grid, *block, shared], *self.mapped(values, pointers, gpu))
        return name

    def run_triton(self, loaded, grid, block, shared, values, gpu):
        name, declared, kinds = loaded.kernel.source, loaded.declared, list(loaded.signature.values())
        # Triton appends scratch pointers, which are never read.
        sizes = [8 if kind[0] == "*" else 4 for kind in kinds]
        assert declared.sizes[: len(sizes)] == sizes, f"{name} declares the arguments {declared.sizes}"
        assert loaded.scratch_bytes == 0, f"{name} uses its scratch pointers"
        assert loaded.passed == len(declared.sizes), f"{name} is passed {loaded.passed} arguments"
        assert block == [declared.threads, 1, 1], f"{name} needs {declared.threads} threads, and got {block}"
        has = declared.static_shared + shared
        assert loaded.shared <= has, (
            f"{name} needs {loaded.shared} bytes of shared memory (LDS), and has {has}"
        )
        pointers = {i: f"{key} of {name}" for i, key in enumerate(loaded.signature) if sizes[i] == 8}
        values, allocations = self.mapped(values[: len(kinds)], pointers, gpu)
        if not (FOLDER / f"broken {name}").exists():
            execute(loaded, tuple(grid), values, allocations)
        return name

    def mapped(self, values, pointers, gpu):
        """Returns the arguments with this process's addresses, and the allocations that they point into."""
        theirs, count = struct.unpack_from("2q", self.memory)
        blocks = np.frombuffer(self.memory, np.int64, 3 * count, 16).reshape(-1, 3).tolist()
        shift, allocations = ctypes.addressof(ctypes.c_char.from_buffer(self.memory)) - theirs, []
        for i, what in pointers.items():
            owners = [
                (at + shift, at + shift + size)
                for at, size, owner in blocks
                if 0 <= values[i] - at < size and owner in (0, gpu)
            ]
            assert owners, f"{what} points to no allocation that its GPU can reach"
            assert values[i] % 16 == 0, f"{what} is not aligned as its compiler was promised"
            values[i], allocations = values[i] + shift, allocations + owners
        return values, allocations


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


with Server(str(FOLDER / "socket"), Client) as server:
    print("ready", flush=True)
    server.serve_forever()
