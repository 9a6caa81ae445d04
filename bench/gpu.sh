#!/usr/bin/env bash
# Test and time everything on a GPU, on random weights. The steps, with their limits in seconds:
#
#     round 240, tests 150            a 7B shape, loaded with from_pretrained(device_map="cuda")
#     int4 200, server 300            the same through mtp.load(quantize=...), and `mtp serve`
#     headline 65, training 45, Q4_K 32, Q8_0 32, sweep 40, all 50
#     moe 585                         ERNIE-4.5-21B-A3B's shape, in 50 GB
#
#     bench/gpu.sh [--rehearse] [--only NAME,NAME...] [FOLDER]
#
# Needs no network and no install: only a Python (set PYTHON) with torch, Triton, transformers,
# accelerate, rich, matplotlib, pytest and pytest-benchmark. `server` is left out without the
# packages of the `serve` extra. Models are written to $TMPDIR: 15 GB, and 45 GB for `moe`.
# --rehearse runs the same steps small, on any machine.
#
# Put the winners of `sweep` in kernels/mtp_kernels/triton_ops/tiles.py. The goals, at ERNIE's shape
# and one row, are the projection at 80% of the measured bandwidth and ahead of every peer, and the
# draft step at 1.5 times the speed of torch.compile.
set -uo pipefail

rehearse=false
if [[ ${1-} == --rehearse ]]; then
    rehearse=true
    shift
fi
only=
if [[ ${1-} == --only ]]; then
    only=$2
    shift 2
fi
out=$(realpath -m "${1:-results/gpu}")
cd "$(dirname "$0")/.."
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD:$PWD/kernels PYTHONUNBUFFERED=1

if $rehearse; then
    export HF_HUB_OFFLINE=1
    clients=(1 2)
    round=(--shape tiny --prompt-tokens 16 --max-new-tokens 32 --repeats 1 --no-compiled)
    moe=(--shape tiny-moe --prompt-tokens 16 --max-new-tokens 32 --repeats 1 --no-compiled)
    tests=(tests/engine/test_graphs.py -k capture_nothing)
    headline=(--hidden 32 --rows 1 --operations concat step)
    sweep=(--hidden 32 --rows 1 2 --operations qkv attention)
    rest=(--hidden 32 --rows 3 --methods ours eager fused-norm)
    quantised=(--hidden 256 --rows 1 --operations down --methods ours eager)
    training=(--shape tiny --steps 2)
elif "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    clients=(1 4 16)
    round=(--shape mistral-7b)
    moe=(--shape ernie-21b)
    tests=(tests/{kernels,draft,engine,target,generation} -k "gpu or triton" -m "not hub")
    headline=(--shapes ernie-21b --rows 1 --operations step concat)
    sweep=(--shapes ernie-21b --rows 1 16)
    rest=(--shapes ernie-21b smollm2-135m ernie-300b)
    quantised=(--shapes ernie-21b --rows 1 4 --operations down swiglu --methods ours eager)
    training=(--shape 7b --steps 5)
else
    echo "$0: $python finds no GPU; set PYTHON to one whose torch does, or pass --rehearse" >&2
    exit 2
fi
# Most of the tests' time is compilation, which spreads well over cores.
if ! $rehearse && "$python" -c 'import xdist' 2>/dev/null; then
    tests+=(-n auto --maxprocesses 6)
fi

mkdir -p "$out"
pytest=(pytest -q -p no:cacheprovider)
failed=0
# step NAME SECONDS MODULE ARGUMENTS...: a failure is noted, and the later steps still run.
step() {
    local name=$1 seconds=$2
    shift 2
    [[ -z $only || ,$only, == *",$name,"* ]] || return 0
    echo "== $name"
    $rehearse && seconds=1200
    timeout --signal INT --kill-after 5 "$seconds" "$python" -m "$@" 2>&1 |
        tee "$out/$name.log" || { echo "== $name failed"; failed=1; }
}
# benchmark NAME SECONDS BUDGET ARGUMENTS...: the budget leaves time for the last case and the
# report, and more where that case may be torch.compile's.
benchmark() {
    local name=$1 seconds=$2 budget=$3
    shift 3
    $rehearse || set -- --budget "$budget" "$@"
    step "$name" "$seconds" "${pytest[@]}" bench --benchmark-quiet --out="$out/$name" "$@"
}

step round 240 bench.round "${round[@]}"
step tests 150 "${pytest[@]}" "${tests[@]}"
step int4 200 bench.round "${round[@]}" --quantize int4 --no-compiled
if $rehearse || "$python" -c 'import fastapi, openai, prometheus_client, uvicorn' 2>/dev/null; then
    step server 300 bench.round "${round[@]}" --clients "${clients[@]}"
else
    echo "== server is left out: install fused-mtp with its serve extra"
fi
benchmark headline 65 35 "${headline[@]}"
step training 45 bench.training steps "${training[@]}"
benchmark Q4_K 32 12 --weights Q4_K "${quantised[@]}"
benchmark Q8_0 32 12 --weights Q8_0 "${quantised[@]}"
benchmark sweep 40 20 --sweep "${sweep[@]}"
benchmark all 50 20 "${rest[@]}"
step moe 585 bench.round "${moe[@]}"
echo "Results are in $out"
exit $failed
