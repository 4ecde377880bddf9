"""Copies by the tensor memory accelerator (TMA), for a cluster of two programs that share what they read.

This is inline PTX, because Triton 3.6 cannot multicast, and its descriptors need an argument that IREE cannot
pass. PTX takes addresses in shared memory, which Triton does not give out. So a kernel keeps all that they
refer to in one allocation, its largest, which Triton puts at `first_address`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

#: The bytes of a descriptor, and those of each row of the box that it copies.
DESCRIPTOR_BYTES, ROW_BYTES = gl.constexpr(128), gl.constexpr(128)


@gluon.constexpr_function
def _constraints(kinds):
    return ",".join(["=r", *kinds])


@gluon.jit
def _ptx(TEXT: gl.constexpr, KINDS: gl.constexpr, operands):
    """`KINDS` has a letter for each operand: "r" for 32 bits, "l" for 64. `$0` is the result, if any."""
    return gl.inline_asm_elementwise(TEXT, _constraints(KINDS), operands, gl.int32, False, 1)


@gluon.constexpr_function
def _with_predicates(text, operands):
    return f"""{{ .reg .pred own, one; setp.eq.u32 own, ${operands + 1}, 0;
        elect.sync _|one, -1; and.pred one, one, own; {text} }}"""


@gluon.jit
def _in_first_warp(TEXT: gl.constexpr, KINDS: gl.constexpr, operands):
    """As `_ptx`, with the predicates `own`, for the partition's first warp, and `one`, for a thread of it.

    The warp's number comes from Triton. One from `%tid` would make `ptxas` take all code as divergent.
    """
    BY_WARP: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0]))
    warps = gl.arange(0, gl.num_warps(), BY_WARP)
    _ptx(_with_predicates(TEXT, len(operands)), KINDS + "r", operands + (warps,))  # noqa: RUF005


@gluon.jit
def first_address():
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)


@gluon.jit
def init_barrier(barrier, ARRIVALS: gl.constexpr):
    _ptx(
        """{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
        @first mbarrier.init.shared::cta.b64 [$1], $2; }""",
        "rr", [barrier, ARRIVALS],
    )  # fmt: skip


@gluon.jit
def meet_partner():
    """Every warp of both programs calls this once, before any uses a barrier."""
    _ptx(
        """fence.mbarrier_init.release.cluster;
        barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;""",
        "", [],
    )  # fmt: skip


@gluon.jit
def wait(barrier, phase):
    _ptx(
        """{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
        @!done bra.uni AGAIN; }""",
        "rr", [barrier, phase],
    )  # fmt: skip


@gluon.jit
def arrive(barrier):
    """Each warp arrives once."""
    _ptx(
        """{ .reg .pred one; bar.warp.sync -1; elect.sync _|one, -1;
        @one mbarrier.arrive.shared::cta.b64 _, [$1]; }""",
        "r", [barrier],
    )  # fmt: skip


@gluon.jit
def arrive_after_copies(barrier):
    """As `arrive`, and the barrier then also waits for the warp's `cp.async`."""
    _ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$1];", "r", [barrier])
    arrive(barrier)


@gluon.jit
def arrive_in_both(barrier):
    """Each warp arrives once at this program's barrier, and once at its partner's."""
    _ptx(
        """{ .reg .pred two; .reg .b32 lane, at; mov.u32 lane, %laneid; setp.lt.u32 two, lane, 2;
        and.b32 lane, lane, 1; mapa.shared::cluster.u32 at, $1, lane;
        @two mbarrier.arrive.shared::cluster.b64 _, [at]; }""",
        "r", [barrier],
    )  # fmt: skip


@gluon.jit
def expect(barrier, count):
    """The warp arrives, and the barrier then also waits for so many bytes."""
    _ptx(
        """{ .reg .pred one; elect.sync _|one, -1;
        @one mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2; }""",
        "rr", [barrier, count],
    )  # fmt: skip


@gluon.jit
def describe(descriptor, draft, matrix, rows, BYTES_A_ROW: gl.constexpr, box_rows):
    """The first warp writes the descriptor of a matrix for its own use, by way of shared memory at `draft`.

    A box arrives in the swizzled layout of `wgmma`, with zeros for whatever lies outside the matrix.
    """
    _in_first_warp(
        """.reg .b32 word; .reg .b64 d, stride; cvt.u64.u32 d, $2; cvt.u64.u32 stride, $5;
        mov.u32 word, %laneid; mad.lo.u32 word, word, 4, $2; @own st.shared.b32 [word], 0; bar.warp.sync -1;
        @one tensormap.replace.tile.global_address.shared::cta.b1024.b64 [d], $3;
        @one tensormap.replace.tile.rank.shared::cta.b1024.b32 [d], 1;
        @one tensormap.replace.tile.box_dim.shared::cta.b1024.b32 [d], 0, 128;
        @one tensormap.replace.tile.box_dim.shared::cta.b1024.b32 [d], 1, $6;
        @one tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [d], 0, $5;
        @one tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [d], 1, $4;
        @one tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [d], 0, stride;
        @one tensormap.replace.tile.element_stride.shared::cta.b1024.b32 [d], 0, 1;
        @one tensormap.replace.tile.element_stride.shared::cta.b1024.b32 [d], 1, 1;
        @one tensormap.replace.tile.elemtype.shared::cta.b1024.b32 [d], 0;
        @one tensormap.replace.tile.interleave_layout.shared::cta.b1024.b32 [d], 0;
        @one tensormap.replace.tile.swizzle_mode.shared::cta.b1024.b32 [d], 3;
        @one tensormap.replace.tile.fill_mode.shared::cta.b1024.b32 [d], 0;
        bar.warp.sync -1;
        @own tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
            [$1], [d], 128;
        @own fence.proxy.tensormap::generic.acquire.gpu [$1], 128;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; bar.warp.sync -1;""",
        "lrlrrr", (descriptor.to(gl.int64), draft, matrix.to(gl.int64), rows, BYTES_A_ROW, box_rows),
    )  # fmt: skip


@gluon.jit
def copy(target, descriptor, row, byte, barrier, policy, TO_BOTH: gl.constexpr):
    """The first warp starts to copy a box. With `TO_BOTH`, the partner gets it too, at the same addresses."""
    COPY: gl.constexpr = """.reg .b16 both; mov.b16 both, 3;
        @one cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"""
    OPERANDS: gl.constexpr = ".L2::cache_hint [$1], [$2, {$4, $3}], [$5]"
    _in_first_warp(
        COPY + ".multicast::cluster" + OPERANDS + ", both, $6;" if TO_BOTH else COPY + OPERANDS + ", $6;",
        "rlrrrl", (target, descriptor.to(gl.int64), row, byte, barrier, policy),
    )  # fmt: skip


@gluon.jit
def cache_policy(read_once):
    """Tells the L2 cache whether to evict what a copy reads before anything else."""
    return gl.inline_asm_elementwise(
        """{ .reg .pred once; setp.ne.u32 once, $1, 0; createpolicy.fractional.L2::evict_normal.b64 $0;
        @once createpolicy.fractional.L2::evict_first.b64 $0; }""",
        "=&l,r", [read_once.to(gl.int32)], gl.int64, True, 1,
    )  # fmt: skip
