#!/usr/bin/env bash
# Unpacks Debian's aarch64 Python and PyPI's aarch64 wheels into a folder, for qemu-user. It needs no root.
set -euo pipefail
mkdir -p "$1"/apt/{lists,archives}/partial
root=$(realpath "$1")
python=$2

touch "$root/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
     -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt")
"${apt[@]}" update || echo "Going on with the package lists that could be read."
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg --extract "$package" "$root"; done

# torch 2.10 is the last whose aarch64 wheel needs no CUDA. pip would judge its requirements by the host's processor.
pip=("$python" -m pip install --quiet --upgrade --target "$root/usr/lib/python3/dist-packages" --only-binary :all:
     --python-version "$(basename "$(readlink "$root/usr/bin/python3")" | tr -d a-z)"
     --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
"${pip[@]}" --no-deps torch==2.10.0
"${pip[@]}" filelock fsspec jinja2 networkx sympy typing-extensions hypothesis pytest pytest-timeout \
    "$("$python" -m pip freeze | grep '^numba==')"
