"""What Hopper's attention kernels share: finding runs of rows and their pages, and a running softmax."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..rows import EXTENT, FIRST_PAGE, POSITION, ROW_FIELDS

#: `best` follows only a score that is more than this above it. Weights up to 2**8 lose no precision in 16
#: bits, and the sums then rarely have to fade.
_SLACK = gl.constexpr(8)


@gluon.jit
def next_run(rows, cursor, stop, WINDOW: gl.constexpr, BN: gl.constexpr, SEES_AHEAD: gl.constexpr = False):
    """The rows from `cursor` that share a sequence: where they end, their positions and their tiles of keys.

    A run of padding rows gets one tile, of which nothing is read.
    """
    m = cursor + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    read = rows + gl.minimum(m, stop - 1) * ROW_FIELDS
    first, first_page = (
        gl.load(rows + cursor * ROW_FIELDS + POSITION),
        gl.load(rows + cursor * ROW_FIELDS + FIRST_PAGE),
    )
    padding = gl.load(read + POSITION) < 0
    differs = gl.where(first < 0, ~padding, padding | (gl.load(read + FIRST_PAGE) != first_page))
    run_end = gl.minimum(gl.min(gl.where(differs, m, stop), 0), stop)
    end = gl.where(first < 0, 0, first + run_end - cursor)
    if SEES_AHEAD:
        end = gl.load(rows + (run_end - 1) * ROW_FIELDS + EXTENT)
    oldest = gl.maximum(first + 1 - WINDOW, 0) // BN if WINDOW > 0 else 0
    newest = gl.maximum(end - 1, 0) // BN
    return run_end, first, end, first_page, newest, newest + 1 - oldest


@gluon.jit
def page_ids(
    table, base, end, PAGE: gl.constexpr, PARTS: gl.constexpr, BN: gl.constexpr, PIECE: gl.constexpr
):
    """A tile of keys is made of pieces that each lie in one page."""
    ids = ()
    for i in gl.static_range(BN // PIECE):
        start = base + i * PIECE
        ids += (gl.load(table + start // PAGE * PARTS, (start >= 0) & (start < end), 0),)
    return ids


@gluon.jit
def masked(scores, positions, base, WINDOW: gl.constexpr, ahead=0):
    """Each row sees so many positions `ahead` of its own."""
    back = (
        positions[:, None]
        - base
        - gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    )
    visible = (back >= -ahead) & (back < WINDOW) if WINDOW > 0 else back >= -ahead
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def softmax(scores, best, total):
    """Gives the tile's weights, what earlier sums must be multiplied by, and the new `best` and `total`."""
    highest = gl.max(scores, 1)
    new_best = gl.where(highest > best + _SLACK, highest, best)
    weights, fade = gl.exp2(scores - new_best[:, None]), gl.exp2(best - new_best)
    return weights, fade, new_best, total * fade + gl.sum(weights, 1)


@gluon.jit
def times(acc, factors):
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@gluon.constexpr_function
def _fading(count):
    """PTX with `count` results, sums and factors. The factors 0 and 2 are those of a thread's two rows."""
    sums, factors = range(count, 2 * count), range(2 * count, 3 * count)
    return f"""{{ .reg .pred own, any; setp.neu.f32 own, ${factors[0]}, 1.0;
        setp.neu.or.f32 own, ${factors[2]}, 1.0, own; vote.sync.any.pred any, own, -1;
        {" ".join(f"mov.f32 ${i}, ${each};" for i, each in enumerate(sums))}
        @!any bra.uni DONE;
        {" ".join(f"mul.f32 ${i}, ${i}, ${each};" for i, each in enumerate(factors))}
        DONE: }}"""


@gluon.constexpr_function
def _floats(results, operands):
    return ",".join(["=&f"] * results + ["f"] * operands)


@gluon.jit
def faded(acc, fade):
    """As `times`, but a warp skips it if its factors are all 1. Gluon's `if` would wait for all warps."""
    COUNT: gl.constexpr = acc.shape[1] // 2
    if COUNT <= 32:  # Asking takes longer than so few products.
        return times(acc, fade)
    fade = gl.convert_layout(fade, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    return gl.inline_asm_elementwise(
        _fading(COUNT), _floats(COUNT, 2 * COUNT), [acc, fade], gl.float32, True, COUNT
    )
