"""Runs a launch's real AMD machine code in tinygrad's emulator. TANK_TINYGRAD names a checkout of it."""

import ctypes
import os
import struct
import sys
from types import SimpleNamespace

sys.path.insert(0, os.environ["TANK_TINYGRAD"])

from test.mockgpu.amd import emu

FAMILIES = {"gfx9": "cdna", "gfx11": "rdna3", "gfx12": "rdna4"}
#: The user registers that a descriptor can ask for before the pointer to the arguments, by their bits.
REGISTERS = (4, 2, 2)
#: The emulator has no caches, and cannot decode RDNA 3's `buffer_gl0_inv`. It becomes two `s_nop`.
WITHOUT_CACHES = struct.pack("<2I", 0xE0AC0000, 0), struct.pack("<2I", 0xBF800000, 0xBF800000)
SPARE = 255


def decode(address, family, decode=emu._decode_at):
    """The emulator shifts a register across lanes one at a time, so such a shift gets a copy to read."""
    code = (ctypes.c_uint8 * 8).from_address(address)
    (program, runner), instruction = found = decode(address, family)
    if not hasattr(type(instruction), "dpp"):
        return found
    source, code[4], size = code[4], SPARE, 4 * emu._wave_size(family)
    (program, runner), _ = decode(address, family)

    def run(*buffers):
        ctypes.memmove(buffers[1].value + SPARE * size, buffers[1].value + source * size, size)
        runner.fxn(*(buffers[i] for i in program.arg.globals))

    return (SimpleNamespace(arg=SimpleNamespace(globals=range(6))), SimpleNamespace(fxn=run)), instruction


emu._decode_at = decode


def execute(loaded, grid, values, allocations):
    declared = loaded.declared
    hidden = {f"hidden_block_count_{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    hidden |= {"hidden_group_size_x": declared.threads, "hidden_group_size_y": 1, "hidden_group_size_z": 1}
    # Kernels load several arguments at a time, and so read past the last.
    arguments = ctypes.create_string_buffer(declared.metadata[".kernarg_segment_size"] + 256)
    for i, each in enumerate(declared.metadata[".args"]):
        value = values[i] if i < len(values) else hidden.get(each[".value_kind"], 0)
        arguments[each[".offset"] : each[".offset"] + each[".size"]] = value.to_bytes(each[".size"], "little")
    address, image = (
        ctypes.addressof(arguments),
        ctypes.create_string_buffer(declared.image.replace(*WITHOUT_CACHES)),
    )
    lds, scratch, settings, properties = struct.unpack_from("<II44xIH", declared.descriptor)
    before = sum(count for bit, count in enumerate(REGISTERS) if properties >> bit & 1)
    family = next(name for prefix, name in FAMILIES.items() if loaded.target.startswith(prefix))
    # The driver fills in the LDS, in units of 512 bytes.
    settings |= -(-lds // 512) << 15
    code, registers = (
        ctypes.addressof(image) + declared.entry,
        [0] * before + [address % 2**32, address >> 32],
    )
    emu.run_asm(
        code, len(image), *grid, declared.threads, 1, 1, address, settings, scratch, family, registers
    )
