"""Seeded data, views with guard cells around them, and a plain oracle for reductions."""

import functools

import torch
from torch.distributed import ReduceOp

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
ONLY_MOVED = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]
REDUCIBLE = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
LAYOUTS = ["contiguous", "offset", "stepped", "transposed"]

_FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def ops_for(dtype):
    if dtype in COMPLEX:
        return ["SUM", "AVG"]
    if dtype in FLOATS:
        return ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]
    return [op for op in _FOLDS if (dtype, op) != (torch.bool, "AVG")]


def reduce_op(name):
    return getattr(ReduceOp, name)


def draw(shape, dtype, *seed):
    """Return a CPU tensor that depends only on the arguments, so every rank can make any rank's."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**63)
    if dtype in FLOATS + COMPLEX:
        return torch.randn(shape, dtype=dtype, generator=generator)
    if dtype in ONLY_MOVED:
        return torch.randint(256, shape, dtype=torch.uint8, generator=generator).view(dtype)
    low, high = (0, 2) if dtype == torch.bool else (-15, 16) if dtype.is_signed else (0, 31)
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def reduced(terms, op):
    """Fold in rank order, 16-bit floats in float32 and integers in int64."""
    dtype = terms[0].dtype
    if dtype in COMPLEX:
        return torch.view_as_complex(reduced([torch.view_as_real(term) for term in terms], op))
    wide = torch.promote_types(dtype, torch.float32) if dtype in FLOATS else torch.int64
    total = functools.reduce(_FOLDS[op], [term.to(wide) for term in terms])
    if op == "AVG":
        total = total.div(
            torch.full_like(total, len(terms)), rounding_mode=None if dtype in FLOATS else "trunc"
        )
    return total.to(dtype)


def raw(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(raw(actual.cpu()), raw(expected)), f"\n{actual}\nis not\n{expected}"


class Guarded:
    """A view of a matrix's values, in memory whose other bytes must not change."""

    def __init__(self, values, layout, device):
        rows, columns = values.shape
        self._offset = 0 if layout == "contiguous" else 3
        self._strides = {"stepped": (2 * columns + 1, 2), "transposed": (1, rows + 1)}.get(
            layout, (columns, 1)
        )
        self._length = 2 * (rows + 1) * (columns + 1) + 8
        self._initial = values
        self._memory = self._image(values).to(device)
        self.view = self._memory.view(values.dtype).as_strided(values.shape, self._strides, self._offset)

    def _image(self, values):
        width = values.element_size()
        image = torch.ones(self._length * width, dtype=torch.uint8)
        strides = (*(stride * width for stride in self._strides), 1)
        cells = image.as_strided((*values.shape, width), strides, self._offset * width)
        cells.copy_(raw(values).view(cells.shape))
        return image

    def assert_holds(self, values=None):
        """By default it must still hold what it began with."""
        expected = self._image(self._initial if values is None else values)
        wrong = (self._memory.cpu() != expected).nonzero().flatten()
        assert wrong.numel() == 0, f"{wrong.numel()} bytes are wrong, from byte {wrong[0]}"
