"""The inputs that a module is checked on: its example, and others like it at other sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tank_runtime.bundle.signature import Argument, Signature, evaluate
from tank_runtime.errors import RequestError

#: A size is tried at its upper bound if that is at most this, or twice the example's.
_LONGEST = 512
#: Large sizes are cut until the inputs have this many values, or twice the example's.
_MOST_VALUES = 2**18
#: If a size breaks the trace's conditions, one that meets them is sought at most this far from it.
_REACH = 256
#: Floats this low are taken for the hidden places of an additive mask.
_MASKED = -1e4


def stand_ins(signature: Signature, examples: Sequence[Tensor]) -> list[Tensor]:
    """Returns random inputs that take only their shapes, signs and orders of magnitude from `examples`.

    Rows that are sorted, and indices that do not repeat, stay so. Many ops are defined only for those.
    """
    random = torch.Generator().manual_seed(0)
    inputs = []
    for x, argument in zip(examples, signature.inputs, strict=True):
        drawn = _stand_in(x.cpu(), argument, random).to(x) if x.numel() else x
        inputs.append(drawn.sort().values if _rises(x) else drawn)
    return inputs


def _rises(x: Tensor) -> bool:
    if not x.ndim or x.dtype == torch.bool:
        return False
    return bool((x[..., 1:] >= x[..., :-1]).all() and (x[..., 1:] > x[..., :-1]).any())


def _stand_in(x: Tensor, argument: Argument, random: torch.Generator) -> Tensor:
    if argument.table_rows:
        return torch.randint(min(argument.table_rows, torch.iinfo(x.dtype).max), x.shape, generator=random)
    if ((x == 0) | (x == 1)).all():
        return _random_mask(x == 1, random)
    if not x.is_floating_point():
        if x.ndim and x.shape[-1] > 1 and x.min() >= 0 and (x.sort().values.diff() != 0).all():
            return torch.rand(x.shape, generator=random).argsort()
        least, most = (int(math.copysign(_magnitude(abs(n)), n)) for n in (x.min().item(), x.max().item()))
        return torch.randint(min(least, 1), max(most, 0) + 1, x.shape, generator=random)
    masked = x <= _MASKED
    values = x.double().nan_to_num(0, 0, 0).masked_fill(masked, 0)
    largest = _magnitude(values.abs().max().item())
    draws = torch.randn(x.shape, generator=random) * _magnitude(values.square().mean().sqrt().item())
    if values.min() >= 0 or values.max() <= 0:
        draws = draws.abs() * values.sum().sign()
    draws = draws.clamp(-largest, largest)
    if masked.any():
        return draws.masked_fill(_random_mask(masked, random), -_magnitude(-x[masked].max().item()))
    return draws


def _random_mask(mask: Tensor, random: torch.Generator) -> Tensor:
    """Every row starts as most of those of `mask` do, so that a row is not left with nothing to attend to."""
    draws = torch.rand(mask.shape, generator=random) < 0.5
    if mask.ndim:
        draws[..., 0] = mask[..., 0].float().mean() >= 0.5
    return draws


def _magnitude(value: float) -> float:
    """Rounds down to a power of two."""
    return 2.0 ** math.floor(math.log2(value)) if 0 < value < math.inf else value


def trials(signature: Signature, examples: Sequence[Tensor]) -> Iterator[tuple[str, list[list[Tensor]]]]:
    """Yields each case's name and a few choices of inputs. Eager torch may refuse the earlier ones."""
    random = torch.Generator().manual_seed(0)
    for sizes in _sizes(signature, signature.check_shapes([x.shape for x in examples])):
        tiled = list(map(_tiled, examples, _shapes(signature, sizes)))
        varied = [_varied(x, argument, random) for x, argument in zip(tiled, signature.inputs, strict=True)]
        # Integers may be positions or lengths on an axis that is now shorter.
        least = min(sizes.values(), default=1)
        short = [x if x.is_floating_point() or x.dtype == torch.bool else x.long() % least for x in varied]
        short = [x.to(like.dtype) for x, like in zip(short, varied, strict=True)]
        name = ", ".join(f"{name} = {size}" for name, size in sizes.items()) or "other values"
        yield name, [varied, tiled, short]


def _sizes(signature: Signature, example: dict[str, int]) -> list[dict[str, int]]:
    """Chooses the dynamic sizes to try.

    They are the example's, then sizes that differ from those and from each other, then the least. After that
    each size in turn is its least, and is large.
    """
    least = {name: size.least for name, size in signature.sizes.items()}
    other: dict[str, int] = {}
    for name, size in example.items():
        most, taken = signature.sizes[name].most or size + _REACH, {*example.values(), *other.values()}
        near = (n for n in _near(min(size + 1, most)) if max(2, least[name]) <= n <= most and n not in taken)
        other[name] = next(near, least[name])
    wanted, room = [example, other, least], max(_MOST_VALUES, 2 * _values(signature, example))
    for name, size in example.items():
        most = signature.sizes[name].most or 0
        # 131 is past the first tile of any kernel.
        large = most if 0 < most <= max(_LONGEST, 2 * size) else max(131, size + 3)
        small = {name: min(size + 1, other[name], max(2, least[name])) for name, size in example.items()}
        while large > other[name] and _values(signature, small | {name: large}) > room:
            large //= 2
        wanted += [other | {name: least[name]}, small | {name: large}]
    found = [_nearest_valid(signature, example, sizes) for sizes in wanted]
    return [sizes for i, sizes in enumerate(found) if sizes not in found[:i]]


def _near(size: int) -> list[int]:
    return sorted(range(max(1, size - _REACH), size + _REACH), key=lambda n: (abs(n - size), -n))


def _nearest_valid(signature: Signature, example: dict[str, int], wanted: dict[str, int]) -> dict[str, int]:
    def valid(sizes: dict[str, int]) -> bool:
        try:
            signature.check_shapes(_shapes(signature, sizes))
        except RequestError:
            return False
        return True

    sizes = wanted if valid(wanted) else example
    for name in wanted:
        moved = (sizes | {name: n} for n in _near(wanted[name]) if n != example[name] or n == wanted[name])
        sizes = next(filter(valid, moved), sizes)
    return sizes


def _shapes(signature: Signature, sizes: Mapping[str, int]) -> list[list[int]]:
    return [[evaluate(str(size), sizes) for size in argument.shape] for argument in signature.inputs]


def _values(signature: Signature, sizes: Mapping[str, int]) -> int:
    return sum(map(math.prod, _shapes(signature, sizes)))


def _tiled(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cuts or repeats `x` along each axis, so that masks and ids stay masks and ids."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x


def _varied(x: Tensor, argument: Argument, random: torch.Generator) -> Tensor:
    """Equal values would hide a wrong order. Floats keep their sign and range, unless all are the same."""
    if argument.table_rows and x.numel() and x.min() == x.max():
        rows = min(argument.table_rows, torch.iinfo(x.dtype).max)
        return torch.randint(rows, x.shape, generator=random).to(x)
    if not x.is_floating_point() or not x.numel():
        return x
    draws = torch.rand(x.shape, generator=random).to(x.device)
    return (x - draws if x.min() == x.max() else x * (1 - draws / 2)).to(x.dtype)
