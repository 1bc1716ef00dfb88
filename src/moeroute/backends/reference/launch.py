"""A reference launch is a plain function, with the options that it was prepared for put in front."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from moeroute.runtime.checks import check_storage

Options = TypeVar("Options")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def launch_of(
    function: Callable[Concatenate[Options, Arguments], Result], options: Options
) -> Callable[Arguments, Result]:
    names = list(inspect.signature(function).parameters)[1:]

    def launch(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        given: dict[str, Any] = dict(zip(names, arguments, strict=False), **named)
        for name, value in given.items():
            if isinstance(value, Tensor):
                check_storage(name, value)
        return function(options, *arguments, **named)

    return launch
