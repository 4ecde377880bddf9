"""The buffers of keys and of values in prefill attention, which two paired programs may fill for each other.

`tiles` has the ring of the keys, and then that of the values. They work as in `ring.py`, but by address, as
the TMA needs: `tiles` is the kernel's largest allocation, and the barriers follow it. Warps arrive singly.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from . import tma

KEYS, VALUES = gl.constexpr(0), gl.constexpr(1)


@gluon.jit
def address(tiles, slot):
    return tma.first_address() + slot * (2 * tiles.shape[1] * tiles.shape[2])


@gluon.jit
def spare_address(tiles):
    """This is room for the draft of a descriptor."""
    return address(tiles, tiles.shape[0]) + tma.DESCRIPTOR_BYTES


@gluon.jit
def _barriers(tiles, slot):
    """One says when the buffer is full, and one when it is empty again."""
    full = address(tiles, tiles.shape[0]) + 16 * slot
    return full, full + 8


@gluon.jit
def _slot(tiles, RING: gl.constexpr, turn):
    """A turn's buffer, and the phase of its barriers."""
    BUFFERS: gl.constexpr = tiles.shape[0] // 2
    return RING * BUFFERS + turn % BUFFERS, turn // BUFFERS & 1


@gluon.jit
def new_tiles(TYPE: gl.constexpr, BUFFERS: gl.constexpr, BN: gl.constexpr, S: gl.constexpr):
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    room = gl.allocate_shared_memory(TYPE, [2 * BUFFERS * BN * S.head_dim // 512 + 1, 8, 64], LAYOUT)
    tiles = room._reinterpret(TYPE, [2 * BUFFERS, BN, S.head_dim], LAYOUT)
    for slot in gl.static_range(2 * BUFFERS):
        full, empty = _barriers(tiles, slot)
        tma.init_barrier(full, 4)
        tma.init_barrier(empty, 16 if S.paired else 8)
    fence_async_shared()
    return tiles


@gluon.jit
def await_full(tiles, RING: gl.constexpr, turn):
    slot, phase = _slot(tiles, RING, turn)
    tma.wait(_barriers(tiles, slot)[0], phase)
    return tiles.index(slot)


@gluon.jit
def await_empty(tiles, RING: gl.constexpr, turn):
    """Gives the buffer's slot, and the barrier at which each of the four filling warps must arrive."""
    slot, phase = _slot(tiles, RING, turn)
    full, empty = _barriers(tiles, slot)
    tma.wait(empty, phase ^ 1)
    return slot, full


@gluon.jit
def release(tiles, RING: gl.constexpr, turn, S: gl.constexpr):
    empty = _barriers(tiles, _slot(tiles, RING, turn)[0])[1]
    if S.paired:
        tma.arrive_in_both(empty)
    else:
        tma.arrive(empty)


@gluon.jit
def drain(tiles, turn):
    """A program must not end while its partner may still arrive at its barriers."""
    for late in range(turn, turn + tiles.shape[0] // 2):
        await_empty(tiles, KEYS, late)
        await_empty(tiles, VALUES, late)
