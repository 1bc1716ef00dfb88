"""Triton's interpreter, without two chores that take most of its time and change no result."""

import dataclasses
import functools


@functools.cache
def speed_up():
    from triton.runtime import interpreter

    # It works out whether each integer operation overflows, and then looks at the answer only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the whole language again whenever one function calls another. Once for each is enough.
    call, called = interpreter.InterpretedFunction.__call__, set()

    def call_patched(function, *arguments, **named):
        if function.fn in called:
            return function.rewrite()(*arguments, **named)
        called.add(function.fn)
        return call(function, *arguments, **named)

    interpreter.InterpretedFunction.__call__ = call_patched
