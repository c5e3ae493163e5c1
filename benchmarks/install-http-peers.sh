#!/bin/sh
# Installs the servers that benchmarks/http.py races, each in a virtual environment of its own under build/peers/.
# One that does not install on this machine is left out of the race.
set -u
cd "$(dirname "$0")/.."

install() {
    folder=build/peers/$1
    shift
    [ "$(cat "$folder/installed" 2>/dev/null)" = "$*" ] && return
    if .ci/uv venv --clear --python "${PYTHON:-python3}" "$folder" && .ci/uv pip install --python "$folder" "$@"; then
        echo "$*" > "$folder/installed"
    else
        echo "$folder is left out: it does not install here" >&2
    fi
}

install triton nvidia-pytriton==0.7.0 onnxruntime
install mlserver mlserver==1.7.1 httptools onnxruntime
install kserve kserve==0.21.0 onnxruntime
