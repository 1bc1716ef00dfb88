"""A pytest plugin under qemu that has the host compile each kernel for it, many times faster than its own LLVM would.

Run as a module, this is the host's side.
"""

import os
import pickle
import subprocess
import sys

import pytest
from llvmlite import binding as llvm


def send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


@pytest.fixture(scope="session", autouse=True)
def own_compiler():
    """The `compile_kernel` that is put aside."""
    from moeroute.backends.cpu.jit import compiler, private

    command = [os.environ["HOST_PYTHON"], "-m", __name__, private.TRIPLE]
    target = {"NUMBA_CPU_NAME": private.CPU_NAME, "NUMBA_CPU_FEATURES": private.FEATURES}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | target, **pipes) as host, pytest.MonkeyPatch.context() as patch:

        def on_the_host(*kernel):
            send(kernel, host.stdin)
            return pickle.load(host.stdout)

        own = compiler.compile_kernel
        patch.setattr(compiler, "compile_kernel", on_the_host)
        yield own


def serve(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: triple
    llvm.Target.from_default_triple = lambda: llvm.Target.from_triple(triple)
    from moeroute.backends.cpu.jit.compiler import compile_kernel

    while sys.stdin.buffer.peek():
        send(compile_kernel(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)


if __name__ == "__main__":
    serve(sys.argv[1])
