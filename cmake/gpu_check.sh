#!/usr/bin/env bash
# Builds and checks the CUDA back end. Needs nvcc, a CUDA build of torch and a GPU, but no network
# if `make deps` was run beforehand.
set -euo pipefail
cd "$(dirname "$0")/.."
cards=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
if [ "$cards" = 0 ]; then
  echo "gpu-check: no GPU was found, so nothing was checked." >&2
  exit 1
fi
nvidia-smi --list-gpus
build=build-gpu
jobs=$(nproc)
cmake -S . -B $build -DSHARDLINE_CUDA=ON -DSHARDLINE_TESTS=ON -DSHARDLINE_BENCH=ON -DSHARDLINE_PYTHON=ON \
  -DCMAKE_CUDA_ARCHITECTURES=native \
  -DCMAKE_PREFIX_PATH="$PWD/.deps/usr" -DPython_EXECUTABLE="$(command -v "${PYTHON:-python3}")" "$@" | grep shardline:
cmake --build $build --parallel "$jobs" >$build/log || { tail -n 60 $build/log; exit 1; }

failed=()
check() {
  echo "== $1 (after $SECONDS s)"
  "${@:2}" || failed+=("$1")
}
tests() {  # in several processes at once, since each test spends most of its time starting CUDA
  local shards=$((jobs > 12 ? 6 : (jobs + 1) / 2))
  seq 0 $((shards - 1)) | SHARDLINE_TEST_GPU=${2:-1} GTEST_TOTAL_SHARDS=$shards xargs -P "$shards" -I{} \
    env GTEST_SHARD_INDEX={} $build/tests/shardline_tests --gtest_brief=1 --gtest_filter="$1"
}
sanitize() {
  SHARDLINE_TEST_GPU=1 compute-sanitizer --tool "$1" --target-processes all --kernel-name kns=shardline \
    --report-api-errors no --error-exitcode 1 $build/tests/shardline_tests --gtest_brief=1 --gtest_filter="$2"
}
mapping() {
  local report
  report=$($build/bin/shardline doctor --ranks 2 --devices 0 --share-devices)
  echo "$report"
  [ "$(grep -c 'read each other' <<<"$report")" = 2 ]
}
gpt() { $build/examples/train_gpt --devices cuda --steps 200 "$@" | grep -E '^(training|step 200|held-out)'; }

check "stage 3's mapping of memory, between two ranks on one card" mapping
check "kernels against the CPU's" tests '*DeviceKernels*'
# One rank uses NCCL. More use it too where each has a card, and otherwise share through the host.
check "training, precision, checkpoints and faults" tests '*native*:LossScale.*:Checkpoint.EveryVersion*'
check "the same between NCCL ranks, over sockets where they share a card" tests \
  '*Clipped*native*:*EveryOverlap*native_stage2:*TwoEngines*native_stage2:*TwoHosts*native*:*SixteenBitsStay*native*:Faults*native_rank2' nccl
check "collectives on every card" $build/bin/shardline doctor --devices cuda --ranks "$cards"
PYTHONPATH=$build/python check "torch.distributed's device, and graph capture beside an engine" \
  "${PYTHON:-python3}" -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node="$cards" \
  tests/python/gpu_check.py
for precision in fp32 bf16 fp16; do
  check "GPT in $precision over NCCL" gpt --ranks "$cards" --precision $precision --overlap full
done
for offload in none optimizer all; do
  check "GPT in stage 3 with offload=$offload" \
    gpt --ranks $((cards > 1 ? cards : 2)) --share-devices --precision bf16 --stage 3 --offload $offload
done
SHARDLINE_TRANSPORT=gloo check "GPT on two ranks sharing a card over Gloo" \
  gpt --ranks 2 --devices 0 --share-devices --precision bf16
check "compute-sanitizer memcheck" sanitize memcheck '*DeviceKernels*Float:*DeviceKernels*BFloat16:Differential*native_ranks1'
check "compute-sanitizer racecheck" sanitize racecheck '*DeviceKernels.Accumulate*BFloat16:*DeviceKernels.Update*BFloat16'
check "benchmarks" $build/bench/shardline_bench --ranks="$cards" --benchmark_filter='update|step_against|cost_of'

if [ ${#failed[@]} -gt 0 ]; then
  printf 'gpu-check FAILED: %s\n' "${failed[@]}" >&2
  exit 1
fi
echo "gpu-check passed on $cards GPU(s) in $SECONDS s."
