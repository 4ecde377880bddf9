"""A ring of buffers in shared memory, which one warpgroup fills while two others multiply.

A ring is a tuple of the buffers, the barriers that say when each is full, and those that say when it is empty
again. Both sides count their *turns* through it.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

#: The registers that three warpgroups have between them, for each thread of one.
REGISTERS = gl.constexpr(504)
_IN_EACH_THREAD = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))


@gluon.jit
def _barriers(BUFFERS: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(BUFFERS):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(TYPE: gl.constexpr, SHAPE: gl.constexpr, ARRIVALS: gl.constexpr, READERS: gl.constexpr = 2):
    """A buffer is full after `ARRIVALS`: one from each thread that copies, or one for all that store."""
    buffers = gl.allocate_shared_memory(TYPE, SHAPE, gl.NVMMASharedLayout(128, TYPE.primitive_bitwidth))
    return buffers, _barriers(SHAPE[0], ARRIVALS), _barriers(SHAPE[0], READERS)


@gluon.jit
def await_full(ring, turn):
    BUFFERS: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(turn % BUFFERS), turn // BUFFERS & 1)
    return ring[0].index(turn % BUFFERS)


@gluon.jit
def await_empty(ring, turn):
    """Gives the buffer, and the barrier to arrive at when it is full."""
    BUFFERS: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(turn % BUFFERS), (turn // BUFFERS & 1) ^ 1)
    return ring[0].index(turn % BUFFERS), ring[1].index(turn % BUFFERS)


@gluon.jit
def publish(full):
    """Marks a buffer as full once the whole warpgroup has stored into it."""
    fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(full)


@gluon.jit
def release(ring, turn):
    mbarrier.arrive(ring[2].index(turn % ring[0].shape[0]))


@gluon.jit
def new_notes():
    """A ring with one buffer of eight numbers, in which the filling warpgroup says what comes next."""
    note = gl.allocate_shared_memory(gl.int32, (1, 8), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return note, _barriers(1, 1), _barriers(1, 2)


@gluon.jit
def write_note(note, full, numbers):
    places = gl.arange(0, 8, _IN_EACH_THREAD)
    joined = gl.zeros_like(places)
    for i in gl.static_range(len(numbers)):
        joined = gl.where(places == i, numbers[i], joined)
    note.store(joined)
    publish(full)


@gluon.jit
def read_note(notes, turn):
    joined, numbers = await_full(notes, turn).load(_IN_EACH_THREAD), ()
    for i in gl.static_range(8):
        numbers += (gl.sum(gl.where(gl.arange(0, 8, _IN_EACH_THREAD) == i, joined, 0), 0),)
    return numbers
