"""Machine code, compiled once per machine and kept on disk.

Numba's own cache misses edits in other files, trusts damaged entries, and needs Numba imported. An entry here is named
by a hash of the sources, the variant and the target, and carries a checksum, so it is right or it is compiled again.
"""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding as llvm

from moeroute.runtime.loading import uninterrupted

_DIGEST_SIZE = hashlib.sha256().digest_size


class Compiled(NamedTuple):
    address: int
    """Where it can be called, for as long as the process lives."""
    parameters: dict[str, str]
    """The kind of each, in order."""


_loaded: dict[tuple[Any, ...], Compiled] = {}


def load(module: str, *variant: Any) -> Compiled:
    """The machine code of `module.build(*variant)`."""
    key = (module, *variant)
    return _loaded.get(key) or uninterrupted(lambda: _loaded.get(key) or _loaded.setdefault(key, _fetch(key)))


def _fetch(key: tuple[Any, ...]) -> Compiled:
    identity = hashlib.sha256(_fingerprint() + repr(key).encode())
    path = directory() / f"{key[0]}-{identity.hexdigest()[:32]}"
    entry = _read(path, identity)
    if entry is None:
        from moeroute.backends.cpu.jit.compiler import compile_kernel

        description, code = compile_kernel(key[0], key[1:])
        entry = json.dumps(description).encode() + b"\0" + code
        _write(path, _checksum(identity, entry) + entry)
    header, _, code = entry.partition(b"\0")
    description = json.loads(header)
    return Compiled(_link(code, description["symbol"], description["unreachable"]), description["parameters"])


def directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("MOEROUTE_CACHE_DIR") or Path(home, "moeroute"))


@functools.cache
def _fingerprint() -> bytes:
    package = Path(__file__).parents[1]
    sources = [
        *package.glob("jit/*.py"),
        *package.glob("*/kernels/*.py"),
        package / "limits.py",
        package.parent / "protocol.py",
        package.parent / "formats.py",
    ]
    host = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    settings = [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX")]
    described = repr((llvmlite.__version__, host, settings)).encode()
    return hashlib.sha256(described + b"".join(source.read_bytes() for source in sorted(sources))).digest()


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


def _link(code: bytes, symbol: str, unreachable: list[str]) -> int:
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
