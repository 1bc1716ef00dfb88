"""Machine code, compiled once per machine and kept on disk.

Numba's own cache misses edits in other files, trusts damaged entries, and needs Numba imported. An entry here is named
by a hash of the sources, the variant and the target, and carries a checksum, so it is right or it is compiled again.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding as llvm

_DIGEST_SIZE = hashlib.sha256().digest_size
_lock = threading.Lock()
_loaded: dict[tuple[Any, ...], int] = {}

# A child that is forked in the middle of a compile would inherit LLVM's locks held.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def address_of(module: str, *variant: Any) -> int:
    """Where `module.build(*variant)` can be called, for as long as the process lives."""
    key = (module, *variant)
    with _lock:
        if key not in _loaded:
            identity = hashlib.sha256(_fingerprint() + repr(key).encode())
            path = directory() / f"{module}-{identity.hexdigest()[:32]}"
            entry = _read(path, identity)
            if entry is None:
                from moeroute.backends.cpu.jit.compiler import compile_kernel

                symbols, code = compile_kernel(module, variant)
                entry = " ".join(symbols).encode() + b"\0" + code
                _write(path, _checksum(identity, entry) + entry)
            _loaded[key] = _link(entry)
        return _loaded[key]


def directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("MOEROUTE_CACHE_DIR") or Path(home, "moeroute"))


@functools.cache
def _fingerprint() -> bytes:
    package = Path(__file__).parents[1]
    sources = [*sorted(package.rglob("*.py")), package / "limits.py", package.parent / "protocol.py"]
    host = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    settings = [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT")]
    described = repr((llvmlite.__version__, host, settings)).encode()
    return hashlib.sha256(described + b"".join(source.read_bytes() for source in sources)).digest()


def _checksum(identity: Any, entry: bytes) -> bytes:
    return hashlib.sha256(identity.digest() + entry).digest()


def _read(path: Path, identity: Any) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, entry = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return entry if checksum == _checksum(identity, entry) else None


def _write(path: Path, contents: bytes) -> None:
    """Where nothing can be written, each process compiles for itself."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(contents)
            draft.replace(path)


def _link(entry: bytes) -> int:
    symbols, _, code = entry.partition(b"\0")
    symbol, *unreachable = symbols.decode().split()
    stubs = "\n".join(f"define void @{name}() {{ ret void }}" for name in unreachable)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    # An engine to each kernel, because different processes give different kernels the same symbols.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(stubs), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(symbol)
    engine.detach()  # Never freed: a daemon thread may still be in a kernel when Python exits.
    return address
