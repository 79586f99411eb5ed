"""Combines blocks of elements from left to right, so that all who do it get the same bits."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..._codecs.views import Array, Element
from .reduce import OPERATORS


class Arithmetic:
    """One operator on one element type. Blocks come and go as they are sent."""

    def __init__(self, op: str, element: Element) -> None:
        operator = OPERATORS[op]
        if not element.kind:
            raise TypeError(
                f"cannot reduce an array of {element.name}: convert it to bools, ints, "
                "complex numbers, or floats of at least 16 bits"
            )
        if element.kind not in operator.array_kinds:
            raise operator.refusal(op, f"an array of {element.name}")
        self.dtype, self._is_mean = element.dtype, op == "MEAN"
        self._combine: Callable[..., Any] = getattr(np, operator.ufunc)
        if op == "PRODUCT" and element.kind == "c":
            self._combine = _multiply_complex
        self._is_bfloat16 = element.name == "bfloat16"
        #: Whether totals are kept in float32, to be rounded once.
        self._widens = element.kind == "f" and element.dtype.itemsize == 2

    def fold(self, operands: Sequence[Array], into: Array | None = None) -> Array:
        """Combine them all. `into` may be one of the first two, and no other."""
        result = np.empty(len(operands[0]), self.dtype) if into is None else into
        # Overflow is the caller's arithmetic, and a warning turned error would end the call.
        with np.errstate(all="ignore"):
            total = self._widen(operands[0]) if self._widens else operands[0]
            space = total if self._widens else result
            for block in operands[1:]:
                self._combine(total, self._widen(block) if self._widens else block, out=space)
                total = space
            if total is not result or self._is_mean:
                self._conclude(total, len(operands), result)
        return result

    def prefixes(self, operands: Iterable[Array]) -> list[Array]:
        """What `fold` gives for the first operand, the first two, and so on."""
        results: list[Array] = []
        with np.errstate(all="ignore"):
            for count, operand in enumerate(map(self._widen, operands), 1):
                if count == 1:
                    total = operand.copy()
                else:
                    self._combine(total, operand, out=total)
                results.append(np.empty(len(total), self.dtype))
                self._conclude(total, count, results[-1])
        return results

    def _widen(self, block: Array) -> Array:
        if self._is_bfloat16:
            return np.left_shift(block, 16, dtype=np.uint32).view(np.float32)
        return block.astype(np.float32) if self._widens else block

    def _conclude(self, total: Array, count: int, result: Array) -> None:
        if self._is_mean:
            # Part by part: complex division would round twice, and spread an infinity.
            parts = total.real.dtype
            quotient = np.empty_like(total) if self._widens else result
            np.divide(total.view(parts), parts.type(count), out=quotient.view(parts))
            total = quotient
        if self._is_bfloat16:
            result[...] = _round_to_bfloat16(total)
        elif total is not result:
            result[...] = total


@functools.lru_cache(maxsize=256)
def arithmetic_for(op: str, element: Element) -> Arithmetic:
    """Raises `TypeError` if the operator does not take such elements."""
    return Arithmetic(op, element)


def _multiply_complex(left: Array, right: Array, out: Array) -> None:
    # numpy fuses these steps on some processors and for some lengths, which changes the rounding.
    real = left.real * right.real - left.imag * right.imag
    out.imag = left.real * right.imag + left.imag * right.real
    out.real = real


def _round_to_bfloat16(floats: Array) -> Array:
    """To the nearest, and ties to even. It is done by hand because tensors need no ml_dtypes."""
    bits = floats.view(np.uint32)
    rounded: Array = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    rounded[np.isnan(floats)] = 0x7FC0
    return rounded
