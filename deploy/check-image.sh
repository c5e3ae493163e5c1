#!/usr/bin/env bash
# Builds the full and the CPU image, and tests them under a strict cluster's rules: a read-only root, no Linux
# capabilities, and an arbitrary user id.
# ENGINE names docker or podman. BUILD_FLAGS and RUN_FLAGS are added to its build and run commands.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

engine=${ENGINE:-}
[[ $engine ]] || engine=$(docker info &>/dev/null && echo docker || echo podman)
command -v "$engine" >/dev/null || fail "this needs a running Docker engine, or podman"
read -ra build_flags <<<"${BUILD_FLAGS:-}"
read -ra run_flags <<<"${RUN_FLAGS:-}"
export BUILDAH_FORMAT=docker # podman's own format drops the health check
name=normserve-check-$$

clean_up() {
    (($? == 0)) || "$engine" logs "$name" >&2 || true
    "$engine" rm --force --volumes "$name" &>/dev/null || true
    "$engine" volume rm "$name" &>/dev/null || true
}
trap clean_up EXIT

call() { curl --silent --show-error --noproxy '*' --max-time 120 "$url$1" "${@:2}"; }

# expect TEXT PATH [CURL_FLAG...] fails unless the reply contains TEXT.
expect() {
    local reply
    if ! reply=$(call "${@:2}") || [[ $reply != *"$1"* ]]; then
        fail "$2 should answer $1, but answers $reply"
    fi
}

# start IMAGE [FLAG...] runs a container and waits until it is ready. NORMSERVE_PORT gets the kind of value that
# Kubernetes sets beside a Service called normserve, which the server must ignore.
start() {
    local patience=${patience:-10}
    "$engine" run --detach --name "$name" --read-only --cap-drop ALL --security-opt no-new-privileges \
        --volume "$name:/data" --publish 127.0.0.1::8000 --env NORMSERVE_PORT=tcp://127.0.0.1:80 \
        "${run_flags[@]}" "${@:2}" "$1" >/dev/null
    SECONDS=0
    url=http://$("$engine" port "$name" 8000)
    until call /readyz --fail &>/dev/null; do
        ((SECONDS < patience)) || fail "$1 is not ready within $patience s"
        sleep 0.1
    done
    echo "ok: $* is ready in about $SECONDS s"
}

stop() {
    "$engine" stop --time 30 "$name" >/dev/null
    [[ $("$engine" inspect --format '{{.State.ExitCode}}' "$name") == 0 ]] || fail "SIGTERM should give exit code 0"
    "$engine" rm --volumes "$name" >/dev/null
}

# The README's example. Its arithmetic is exact in floating point, so every device must return the same text.
input='"input": [[[1, 2, 3], [4, 6, 8]]]'
open='"input": {"shape": [-1, 2, 3]}'
parameters='"mean": [2, 6], "var": [1, 4], "epsilon": 0, "activation": "relu"'
output='[[[0.0,0.0,1.0],[0.0,0.0,1.0]]]'

runs_on() {
    for device; do
        expect "$output" "/v1/operators/batch_normalization/run?device=$device" --data "{$input, $parameters}"
        expect "$output" "/v1/plans/kept/run?device=$device" --data "{$input}"
        echo "ok: it runs on $device"
    done
}

# Inspecting a model shows that the image has the onnx extra, room for an upload, and a working child process.
works_on_a_model() {
    local graph='<ir_version: 8, opset_import: ["": 17]> g (float[2, 2] x) => (float[2, 2] y) <float[2] s = {1, 2}>
        { y = LayerNormalization(x, s) }'
    local write='import onnx, sys; sys.stdout.buffer.write(onnx.parser.parse_model(sys.argv[1]).SerializeToString())'
    "$engine" exec "$name" python -c "$write" "$graph" | expect layer_normalization /v1/models/inspect --form model=@-
    echo "ok: it inspects a model"
}

"$engine" build "${build_flags[@]}" --tag normserve:latest .
"$engine" build "${build_flags[@]}" --tag normserve:cpu --target cpu .

start normserve:latest --user 54321:54321 --tmpfs /tmp:noexec
expect '"id":"kept"' /v1/operators/batch_normalization/configure --data "{\"name\": \"kept\", $open, $parameters}"
runs_on cpu opencl gles
expect '"status":403' /v1/plans --header 'Host: page.example'
expect swagger /docs
expect /v1/models/fold /openapi.json
works_on_a_model
for _ in {1..300}; do
    [[ $("$engine" inspect --format '{{json .State}}' "$name") == *'"Status":"healthy"'* ]] && break
    # Without systemd, podman runs no health check by itself.
    "$engine" healthcheck run "$name" &>/dev/null || sleep 0.1
done
[[ $("$engine" inspect --format '{{json .State}}' "$name") == *'"Status":"healthy"'* ]] || fail "it is not healthy"
stop

# The stored plan must survive a new container with a different user. The image's compiled kernels are hidden here, as
# they would be on another processor, so the server must compile its own.
patience=60 start normserve:latest --user 12345:0 --env NUMBA_CACHE_DIR=/nowhere
runs_on cpu opencl gles
stop

patience=30 start normserve:latest --user 54321:54321 --env NORMSERVE_WORKERS=2
runs_on cpu opencl gles
works_on_a_model
stop

start normserve:cpu --cpus 1 --memory 1g
[[ $("$engine" exec "$name" id -u) != 0 ]] || fail "the image's own user is root"
runs_on cpu
expect '"threads":1,' /v1/info
expect '"memory_budget":402653184,' /v1/info
call /v1/plans/kept --request DELETE --fail
stop

# A store with room for only one plan must refuse the second with 507.
start normserve:cpu --tmpfs /small:size=1,mode=777 --env NORMSERVE_STORE=/small
expect '"id":"kept"' /v1/operators/batch_normalization/configure --data "{\"name\": \"kept\", $open, $parameters}"
expect '"status":507' /v1/operators/batch_normalization/configure --data "{$open, $parameters}"
runs_on cpu
stop
echo "ok: both images pass"
