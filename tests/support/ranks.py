"""Real processes for the distributed tests. They meet through a file and talk over loopback."""

import datetime
import fcntl
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
from torch import distributed
from torch.distributed.tensor import DTensor, debug

from moeroute.backends.cpu.jit import cache

DEADLINE = 180  # Seconds for a case, which may have kernels to compile.
LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo")
_PRELOADED = [
    *("moeroute.nn.share", "moeroute.backends.cpu", "moeroute.verify.formulas", "pytest"),
    *("torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp", "torch._functorch.aot_autograd"),
]


def whole(tensors):
    return {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in tensors.items()}


def _one_at_a_time(fetch):
    """With a cold cache every rank would compile the same kernel. This way the others find it on disk."""

    def in_turn(key):
        with open(__file__) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return fetch(key)

    return in_turn


def _serve(connection):
    cache._fetch = _one_at_a_time(cache._fetch)
    os.environ.update(LOOPBACK)
    while True:
        group, case, args = connection.recv()
        torch.set_num_threads(1)  # Accelerate changes it, and MKL's last bits follow.
        try:
            distributed.init_process_group(**group, timeout=datetime.timedelta(seconds=DEADLINE))
            # These would hand out the equal meshes of earlier cases, whose groups are gone.
            debug._clear_python_sharding_prop_cache()
            debug._clear_fast_path_sharding_prop_cache()
            case(*args)
            if distributed.is_initialized():
                distributed.barrier()
                distributed.destroy_process_group()
            connection.send(None)
        except BaseException:
            connection.send(traceback.format_exc())


class Ranks:
    """Runs each case in a new process group, but keeps the processes for as long as cases pass."""

    def __init__(self):
        # A fork server imports torch once for all ranks, but CUDA does not survive a fork.
        self._context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        self._context.set_forkserver_preload(_PRELOADED)
        self._workers = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def run(self, size, case, *args, backend="gloo", dying=None):
        """Call `case(*args)` on `size` ranks. Fails as soon as one does, or ends, unless that is the rank `dying`."""
        while len(self._workers) < size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        try:
            with tempfile.TemporaryDirectory() as folder:
                group = {"backend": backend, "init_method": f"file://{folder}/store", "world_size": size}
                pending = {connection: rank for rank, (_, connection) in enumerate(self._workers[:size])}
                for connection, rank in pending.items():
                    connection.send((group | {"rank": rank}, case, args))
                self._collect(pending, dying)
        except BaseException:
            self.close()
            raise
        if dying is not None:
            self._workers.pop(dying)[0].join()

    @staticmethod
    def _collect(pending, dying):
        end = time.monotonic() + DEADLINE
        while pending:
            ready = wait(list(pending), max(end - time.monotonic(), 0))
            assert ready, f"ranks {list(pending.values())} did not finish"
            for connection in ready:
                rank = pending.pop(connection)
                try:
                    failure = connection.recv()
                except EOFError:
                    failure = None if rank == dying else "the process ended"
                assert failure is None, f"rank {rank}: {failure}"

    def close(self):
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers.clear()
