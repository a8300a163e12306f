#!/usr/bin/env bash
# Runs one language's tests on the CPU and on stand-in cards: run_tests.sh cpp|python
#
# What takes the same path on both runs on one of them, unless FULL is set. ONLY picks tests by name, and
# implies FULL. Without the CUDA back end there are no cards, and everything runs on the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$SHARDLINE_BUILD only=${ONLY:-} full=${FULL:-}${ONLY:-}
has_cards() { [ -e "$build/has-cuda" ]; }
on_cards() { SHARDLINE_TEST_GPU=1 "$build/with-cards" --cards 4 "$@"; }

cpp() {
  local of_cards='Cuda.*:StandInCards.*:SmallStateOnCards.*'
  local moved='*/native_stage1:Offloaded.*/native_*:*/native_offload_all:Faults.*/native_rank2:Differential.*/native_ranks2'
  local on_both='*/native_stage3:*/native_offload_none:LossScale.*:Packing.*:Checkpoint.EveryVersion*:*DeviceKernels*/BFloat16'
  local sweeps='*/gloo_stage1:*/gloo_stage3:Differential.*/gloo_ranks1:Differential.*/gloo_ranks4:Differential.*/sim_ranks3'
  local cpu="*-$of_cards:$sweeps" cards="$of_cards:$moved:$on_both"
  ! has_cards || cpu+=":$moved"
  [ -z "$full" ] || cpu="*-$of_cards" cards+=':*/native_*:*DeviceKernels*'
  run() {
    local names
    names=$("$build/tests/shardline_tests" --gtest_list_tests --gtest_filter="$1" |
      awk -v only="$only" '/^[^ ]/ { suite = $1 } /^  / && index(suite $1 " ", only) + (only == "") { printf "%s:", suite $1 }')
    [ -z "$names" ] || "${@:2}" "$build/tests/shardline_tests" --gtest_brief=1 --gtest_filter="$names"
  }
  run "$cpu" env
  ! has_cards || run "$cards" on_cards
}

python_() {
  local cpu='not cards or cpu or both'
  has_cards && [ -z "$full" ] || cpu=''
  run() { "${@:2}" python -m pytest -q -k "$only" -m "$1" || [ "$?${only:+-none chosen}" = '5-none chosen' ]; }
  run "$cpu" env
  ! has_cards || run 'cards and not cpu' on_cards
}

case $1 in cpp) cpp ;; python) python_ ;; esac
