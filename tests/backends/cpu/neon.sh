#!/bin/bash
# Runs the CPU kernels' tests on an emulated aarch64, which shows results and instructions but nothing about speed.
# Needs Debian's qemu-user-static, and no root. Arguments replace pytest's.
set -euo pipefail
cd "$(dirname "$0")/../../.."
base=$PWD/build/neon
root=$base/root

command -v qemu-aarch64-static >/dev/null || { echo "Install qemu-user-static first." >&2; exit 1; }

if [ ! -d "$root" ]; then
    mkdir -p "$base"/apt/{lists,archives}/partial
    touch "$base/apt/status"
    # A state and a cache of its own, so that the host's apt stays as it is.
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State="$base/apt" -o Dir::State::status="$base/apt/status" -o Dir::Cache="$base/apt"
        -o Debug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
    for package in "$base"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root.new"; done
    [ -e "$root.new/lib" ] || ln -s usr/lib "$root.new/lib"
    mv "$root.new" "$root"
fi
arm=(qemu-aarch64-static -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3")

if [ ! "$base/packages" -nt constraints.txt ]; then
    rm -rf "$base"/packages{,.new}
    "${PYTHON:-python3}" -m pip install --quiet --target "$base/packages.new" --only-binary :all: -c constraints.txt \
        --python-version "$("${arm[@]}" -c 'import platform; print(platform.python_version())')" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        cachetools numba ml_dtypes platformdirs pydantic pytest
    mv "$base/packages.new" "$base/packages"
fi

[ $# -gt 0 ] || set -- tests/backends/cpu/test_{instructions,halves,functions,moments,tiling}.py tests/backends/test_cases.py \
    -k "not opencl and not gles"
# qemu cannot start an aarch64 child, which is where a process sends its later compiles.
main='import sys, pytest
from normserve.backends.cpu import loader
loader.MAX_COMPILES_IN_PROCESS = sys.maxsize
sys.exit(pytest.main())'
PYTHONPATH=$base/packages:service NUMBA_CACHE_DIR=$base/cache \
    exec "${arm[@]}" -c "$main" --confcutdir tests/backends -p no:cacheprovider "$@"
