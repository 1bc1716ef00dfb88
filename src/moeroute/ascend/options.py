"""torch_npu's conventions for options: None stands for the default."""

from typing import Any

from moeroute.runtime.checks import MAX_INDEX, check_flag, check_int
from moeroute.runtime.errors import invalid


def optional_int(name: str, value: Any, default: int, low: int, high: int = MAX_INDEX) -> int:
    return check_int(name, default if value is None else value, low, high)


def optional_flag(name: str, value: Any, default: bool = False) -> bool:
    return default if value is None else check_flag(name, value)


def refuse_unserved(**keywords: Any) -> None:
    """For torch_npu's keywords that nothing here implements. An empty list of tensors is none."""
    for name, value in keywords.items():
        if value is not None and not (isinstance(value, (list, tuple)) and not value):
            raise invalid(name, "None, as moeroute does not serve it", f"of type {type(value).__name__}")
