"""The operators of a reduction, and what each does to each kind of value."""

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Final

import attrs


class Reduce(enum.Enum):
    """How a reduction combines the members' values, element by element.

    Values are combined from left to right in member order, so every member gets the same bits.
    Python's numbers follow Python's arithmetic, and arrays follow numpy's, in which ints wrap.
    """

    #: The greatest value, or NaN if any value is NaN.
    MAX = "MAX"
    #: The least value, or NaN if any value is NaN.
    MIN = "MIN"
    #: The sum, which is exact for Python ints. An array of bools is refused, since it could not
    #: hold a count.
    SUM = "SUM"
    #: The product. For Python ints it must fit 64 bits, or every member raises `OverflowError`.
    PRODUCT = "PRODUCT"
    #: The sum divided by the number of values. Arrays of ints and of bools are refused.
    MEAN = "MEAN"
    #: Bitwise and, of ints or bools.
    AND = "AND"
    #: Bitwise or, of ints or bools.
    OR = "OR"
    #: Bitwise exclusive or, of ints or bools.
    XOR = "XOR"


Fold = Callable[[Sequence[Any]], Any]


@attrs.frozen
class Operator:
    """What one member of `Reduce` does, to every kind of value."""

    #: Combine one column of Python ints, or of floats if it takes them.
    ints: Fold
    floats: Fold | None
    #: numpy's name for it, and the kinds of dtype that it takes.
    ufunc: str
    array_kinds: str = "biufc"
    #: Turns a column's total and length into the result, on the member that gets it.
    finish: Callable[[Any, int], Any] | None = None

    def refusal(self, op: str, what: str) -> TypeError:
        if self.floats is None:
            return TypeError(f"Reduce.{op} is bitwise, and cannot combine {what}")
        if op == "SUM":
            return TypeError(
                f"Reduce.SUM cannot combine {what}, which has no room for a count; use "
                "Reduce.OR to learn whether any is true, or convert it to ints to count them"
            )
        return TypeError(f"Reduce.{op} cannot combine {what}; convert it to floats")


def _in_order(combine: Callable[[Any, Any], Any]) -> Fold:
    # Floats do not use sum(), whose rounding differs between Python versions.
    return functools.partial(functools.reduce, combine)


def _first_nan_or(choose: Fold) -> Fold:
    return lambda column: next(filter(math.isnan, column), None) or choose(column)


def _capped_product(column: Sequence[int]) -> int:
    """The cap keeps a product that is too large small enough to be sent, and still too large."""
    return max(-(2**64), min(math.prod(column), 2**64))


def _check_product(product: float, _: int) -> float:
    if type(product) is int and not -(2**63) <= product < 2**63:
        raise OverflowError("the product of the members' ints does not fit 64 bits; pass floats")
    return product


OPERATORS: Final = {
    "MAX": Operator(max, _first_nan_or(max), "maximum"),
    "MIN": Operator(min, _first_nan_or(min), "minimum"),
    "SUM": Operator(sum, _in_order(operator.add), "add", "iufc"),
    "PRODUCT": Operator(
        _capped_product, _in_order(operator.mul), "multiply", finish=_check_product
    ),
    "MEAN": Operator(sum, _in_order(operator.add), "add", "fc", finish=operator.truediv),
    "AND": Operator(_in_order(operator.and_), None, "bitwise_and", "biu"),
    "OR": Operator(_in_order(operator.or_), None, "bitwise_or", "biu"),
    "XOR": Operator(_in_order(operator.xor), None, "bitwise_xor", "biu"),
}
