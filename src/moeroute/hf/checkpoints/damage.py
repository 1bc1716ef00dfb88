"""Naming the file behind an error in other libraries' code, which fails in any way on what it does not expect."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from moeroute.runtime.errors import ArgumentError


@contextmanager
def reported_as(fault: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ImportError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400]  # Some go on to list every family.
        lines = (frame.line or "" for frame in reversed(traceback.extract_tb(error.__traceback__)))
        setting = next((f", in `{line}`" for line in lines if re.search(r"\bconfig\.\w", line)), "")
        raise ArgumentError(f"{fault}: {type(error).__name__}: {reason}{setting}") from error
