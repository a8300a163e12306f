#!/usr/bin/env bash
# Builds and checks the CUDA back end: gpu_check.sh [PART...] [-DCMAKE_OPTION...]
#
# Needs nvcc, a CUDA build of torch and a GPU, but no network if `make deps` was run beforehand. Each part
# builds only what it needs. Under with-cards it rehearses in build/, which `make test-build` has made.
set -euo pipefail
cd "$(dirname "$0")/.."

known=(doctor stage3 kernels nccl trainer speed cpp python) # the most valuable first
parts=() options=()
for word in "$@"; do
  if [[ $word == -* ]]; then
    options+=("$word")
  elif [[ " ${known[*]} " == *" $word "* ]]; then
    parts+=("$word")
  else
    echo "gpu-check: there is no part '$word'. The parts are: ${known[*]}." >&2
    exit 2
  fi
done
[ ${#parts[@]} -gt 0 ] || parts=("${known[@]}")

jobs=$(nproc)
python=$(command -v "${PYTHON:-python3}")
rehearsal=${SHARDLINE_STAND_IN_CARDS:+yes}
if [ "$rehearsal" ]; then
  build=build python=build/venv/bin/python
  cards=$($python -c 'import torch; print(torch.cuda.device_count())')
else
  build=build-gpu
  cards=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
  if [ "$cards" = 0 ]; then
    echo "gpu-check: no GPU was found, so nothing was checked." >&2
    exit 1
  fi
  nvidia-smi --list-gpus
  # Ninja compiles the tests while it compiles the library.
  [ -e $build/CMakeCache.txt ] || ! command -v ninja >/dev/null || options+=(-G Ninja)
  cmake -S . -B $build -DSHARDLINE_CUDA=ON -DSHARDLINE_TESTS=ON -DSHARDLINE_BENCH=ON -DSHARDLINE_PYTHON=ON \
    -DCMAKE_CUDA_ARCHITECTURES=native -DCMAKE_PREFIX_PATH="$PWD/.deps/usr" -DPython_EXECUTABLE="$python" \
    "${options[@]}" | grep shardline:
fi
export PYTHONPATH=$PWD/$build/python SHARDLINE_BUILD=$PWD/$build

failed=()
compile() { cmake --build $build --parallel "$jobs" --target "$@" >$build/log || { tail -n 60 $build/log; exit 1; }; }
check() {
  echo "== $1 (after $SECONDS s)"
  "${@:2}" || failed+=("$1")
}
tests() { # in several processes at once, since each test spends most of its time starting CUDA
  local shards=$((jobs > 12 ? 8 : (jobs + 1) / 2))
  seq 0 $((shards - 1)) | SHARDLINE_TEST_GPU=${2:-1} GTEST_TOTAL_SHARDS=$shards xargs -P "$shards" -I{} \
    env GTEST_SHARD_INDEX={} $build/tests/shardline_tests --gtest_brief=1 --gtest_filter="$1"
}
sanitize() {
  [ "$rehearsal" ] || SHARDLINE_TEST_GPU=1 compute-sanitizer --tool "$1" --target-processes all \
    --kernel-name kns=shardline --report-api-errors no --error-exitcode 1 \
    $build/tests/shardline_tests --gtest_brief=1 --gtest_filter="$2"
}
mapping() {
  local report
  report=$($build/bin/shardline doctor "$@")
  echo "$report"
  [[ $report == *"stage 3"* && $report != *"NOT AVAILABLE"* ]]
}
gpt() { $build/examples/train_gpt --devices cuda --share-devices "$@" | grep -E '^(training|held-out)'; }
ends_alike() { # a GPT of 100 M parameters, with the options, ends within 1% of stage 2's loss
  local size=(--layers 8 --width 1024 --heads 8 --steps 30) output loss
  [ ! "$rehearsal" ] || size=(--layers 1 --width 64 --steps 5)
  output=$(gpt --ranks $((cards > 1 ? cards : 2)) --precision bf16 "${size[@]}" "$@") || return
  echo "$output"
  loss=$(grep -oP -- '-> \K[0-9.]+' <<<"$output") || return
  awk -v a="$loss" -v b="${stage2_loss:=$loss}" 'BEGIN { exit !(a > 0.99 * b && a < 1.01 * b) }'
}

part_doctor() {
  compile shardline_command
  check "collectives and stage 3's mapping on every card" mapping --devices cuda --ranks "$cards"
  check "the same between two ranks on one card" mapping --ranks 2 --devices 0 --share-devices
}
part_stage3() {
  compile train_gpt
  check "GPT in stage 2" ends_alike --stage 2
  for offload in none optimizer all; do
    check "GPT in stage 3 with offload=$offload" ends_alike --stage 3 --offload $offload
  done
}
part_kernels() {
  compile shardline_tests
  check "kernels against the CPU's" tests '*DeviceKernels*:Packing.*'
  check "compute-sanitizer memcheck" sanitize memcheck '*DeviceKernels*Float:*DeviceKernels*BFloat16:Packing.BothFormats*'
  check "compute-sanitizer racecheck" sanitize racecheck 'Packing.BothFormats*:*DeviceKernels.Accumulate*BFloat16:*DeviceKernels.Update*BFloat16'
}
part_nccl() {
  compile shardline_tests train_gpt
  check "training and faults between NCCL ranks, over sockets where they share a card" tests \
    '*Clipped*native*:*EveryOverlap*native_stage2:*TwoEngines*native_stage2:*TwoHosts*native*:*SixteenBitsStay*native*:Faults*native_rank2' nccl
  for precision in fp32 bf16 fp16; do
    check "GPT in $precision" gpt --ranks "$cards" --steps 100 --precision $precision --overlap full
  done
  SHARDLINE_TRANSPORT=gloo check "GPT on two ranks sharing a card over Gloo" gpt --ranks 2 --devices 0 --steps 100
}
part_trainer() {
  compile shardline_python
  check "torch.distributed's device, graph capture, and Trainer beside its DDP" \
    "$python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node="$cards" tests/python/gpu_check.py
}
part_speed() {
  [ ! "$rehearsal" ] || return 0
  compile shardline_bench
  check "benchmarks" $build/bench/shardline_bench --ranks="$cards" --benchmark_filter='update|step_against|cost_of'
}
part_cpp() { # One rank uses NCCL. More use it too where each has a card, and otherwise share through the host.
  compile shardline_tests
  check "the C++ suites in stage 3, with offload, and at random" tests \
    '*native_stage3:*native_offload*:Differential*native*:Offloaded*native*:LossScale.*:Checkpoint.EveryVersion*'
}
part_python() {
  compile shardline_python shardline_command
  SHARDLINE_TEST_GPU=1 check "Python's suites" "$python" -m pytest -q -m 'cards and not cpu' \
    tests/python/test_{large,placement,checkpoints,quantize}.py
}

for part in "${parts[@]}"; do "part_$part"; done
if [ ${#failed[@]} -gt 0 ]; then
  printf 'gpu-check FAILED: %s\n' "${failed[@]}" >&2
  exit 1
elif [ "$rehearsal" ]; then
  echo "gpu-check was rehearsed on stand-in cards (${parts[*]}). That is no run on a GPU."
else
  echo "gpu-check passed on $cards GPU(s) in $SECONDS s: ${parts[*]}."
fi
