"""Looking inside a running kernel."""

from llvmlite import ir

from moeroute.backends.cpu.jit.memory import pointer, stack, store
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import F64, I8, I32, I64, Value, builders, constants


@traced
def show(name: str, value: Value) -> None:
    """Print every lane to the standard error, as one line."""
    lanes = [value[lane] for lane in range(value.lanes)] or [value]
    text = f"{name.replace('%', '%%')}:{(' %.9g' if value.is_float else ' %lld') * len(lanes)}\n\0".encode()
    store(template := stack(len(text)), constants(I8, text))
    module, signature = builders[-1].module, ir.FunctionType(I32.type, [I32.type, I8.type.as_pointer()], var_arg=True)
    dprintf = module.globals.get("dprintf") or ir.Function(module, signature, "dprintf")
    numbers = (lane.to(F64 if value.is_float else I64).ir for lane in lanes)
    builders[-1].call(dprintf, [I32.type(2), pointer(template), *numbers])
