"""What `make test-arm` runs under qemu, beside some of the tests of quantised products."""

import os

import torch

from moeroute.backends.cpu.jit import cache, compiler, target
from support import cpu_scenarios


def test_sdot_is_used_where_the_processor_has_it():
    assert target.ARM
    assert target.SDOT is (os.environ.get("NUMBA_CPU_NAME") != "generic")


def test_arm_compiles_for_itself(own_compiler, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "compile_kernel", own_compiler)
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setenv("MOEROUTE_CACHE_DIR", str(tmp_path))
    cpu_scenarios.sort()
    assert len([*tmp_path.iterdir()]) == 2  # The kernel, and the entry by which Python calls it.


def test_every_kernel_with_inputs_at_the_end_of_a_page():
    cpu_scenarios.kernels()


def test_flushing_subnormals_in_pytorch_changes_no_bit(set_threads):
    try:
        cpu_scenarios.flushed()
    finally:
        torch.set_flush_denormal(False)
