#!/usr/bin/env bash
# Runs pytest on a Neoverse N1 under qemu-user: run.sh FOLDER HOST_PYTHON [pytest's arguments]
set -euo pipefail
root=$(realpath "$1")
export HOST_PYTHON=$2 PYTHONPATH="$PWD/src:$PWD/tests"
shift 2

# LLVM and PyTorch read the processor from this file, and qemu would show them the host's.
features="fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"
mkdir -p "$root/proc"
for number in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$number" Features "$features" "CPU implementer" 0x41 "CPU architecture" 8 \
        "CPU variant" 0x3 "CPU part" 0xd0c "CPU revision" 1
    echo
done > "$root/proc/cpuinfo"

exec qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3" \
    -m pytest -p arm.cross_compiling -o timeout=3600 "$@"
