"""What a code object says about its one kernel, read from its bytes alone."""

import io
import re
import struct
from dataclasses import dataclass

import msgspec
from elftools.elf.elffile import ELFFile


@dataclass
class Declared:
    #: The bytes of each argument that the launch passes.
    sizes: list
    threads: int
    static_shared: int = 0
    #: For AMD: the metadata of the kernel, its descriptor, and the loaded image with the offset of the code.
    metadata: dict | None = None
    descriptor: bytes = b""
    image: bytes = b""
    entry: int = 0


def read(code):
    return read_hsaco(code) if code.startswith(b"\x7fELF") else read_ptx(code.decode())


def read_ptx(text):
    arguments = text.split(".entry", 1)[1].split(")", 1)[0]
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", arguments)]
    return Declared(sizes, int(re.search(r"\.reqntid (\d+)", text)[1]))


def read_hsaco(code):
    elf = ELFFile(io.BytesIO(code))
    (note,) = elf.get_section_by_name(".note").iter_notes()
    (kernel,) = msgspec.msgpack.decode(note["n_descdata"])["amdhsa.kernels"]
    image = bytearray()
    for segment in elf.iter_segments("PT_LOAD"):
        image[len(image) :] = bytes(segment["p_vaddr"] - len(image)) + segment.data()
    (symbol,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(kernel[".symbol"])
    descriptor = bytes(image[symbol["st_value"] :][:64])
    lds, entry = struct.unpack_from("<I12xq", descriptor)
    assert lds == kernel[".group_segment_fixed_size"], "its descriptor and its metadata differ on LDS"
    # The descriptor's bit 10 asks for waves of 32.
    assert kernel[".wavefront_size"] == (32 if descriptor[57] & 4 else 64), "they differ on the wave's size"
    sizes = [each[".size"] for each in kernel[".args"] if not each[".value_kind"].startswith("hidden")]
    threads = kernel[".max_flat_workgroup_size"]
    return Declared(sizes, threads, lds, kernel, descriptor, bytes(image), symbol["st_value"] + entry)
