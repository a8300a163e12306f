#!/usr/bin/env bash
# Unpacks GoogleTest, Google Benchmark and nlohmann/json from Debian's or Ubuntu's packages into
# .deps/, without root. That folder lets the tests build on a machine with no network.
set -euo pipefail
cd "$(dirname "$0")/.."
if ! command -v apt-get >/dev/null; then
  echo "Install GoogleTest, Google Benchmark and nlohmann/json with your package manager." >&2
  exit 1
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists/partial,cache,deps}
apt=(-o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=1)
apt-get "${apt[@]}" -qq update
runtime=$(apt-cache "${apt[@]}" depends libbenchmark-dev | grep -o 'libbenchmark[0-9][a-z0-9.]*')
(cd "$work" && apt-get "${apt[@]}" -qq download libgtest-dev libgmock-dev libbenchmark-dev "$runtime" nlohmann-json3-dev)
for package in "$work"/*.deb; do dpkg -x "$package" "$work/deps"; done
rm -rf .deps
mv "$work/deps" .deps
