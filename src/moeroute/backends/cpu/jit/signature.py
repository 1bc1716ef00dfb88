"""The kinds of a kernel's parameters: these two, `int` and `float`."""

from typing import Annotated, Any

POINTER, OPTIONAL_POINTER, INT, FLOAT = "a tensor", "a tensor or None", "an int", "a float"

Pointer = Annotated[int, POINTER]
"""A tensor, which the kernel gets as the address of its first element."""
OptionalPointer = Annotated[int, OPTIONAL_POINTER]
"""The same, or 0 for None."""


def kind_of(annotation: Any) -> str:
    return {Pointer: POINTER, OptionalPointer: OPTIONAL_POINTER, int: INT, float: FLOAT}[annotation]
