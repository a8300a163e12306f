#!/usr/bin/env bash
# Makes the virtual environment that `make` works in, with the named dependency groups of
# pyproject.toml, and prints its folder. The user's own Python is only read.
#
#   environment.sh [torch] GROUP...
set -euo pipefail
cd "$(dirname "$0")/.."

pinned_torch=2.16.0
python=${PYTHON:-python3}
describe='
import importlib.metadata as m, importlib.util as u, os, sys
spec = u.find_spec("torch")
version = m.version("torch") if spec else "0.0"
if tuple(map(int, version.split(".")[:2])) >= (2, 11):
    print(os.path.realpath(os.path.dirname(os.path.dirname(spec.origin))))
elif spec:
    print(f"torch {version} is older than 2.11, so a newer one is installed beside it", file=sys.stderr)
'
own_packages=$("$python" -c "$describe")
key=$("$python" -c 'import sys; print(sys.version, sys.base_prefix, sys.argv[1])' "$own_packages" | cksum | cut -d' ' -f1)
venv=${SHARDLINE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/shardline}/venv-$key
# If that Python is one of these environments already, it must not be stacked on itself.
prefix=$("$python" -c 'import os, sys; print(os.path.realpath(sys.prefix))')
[ "$(dirname "$prefix")" != "$(realpath -m "$(dirname "$venv")")" ] || venv=$prefix

once() {  # runs a command unless it has succeeded before under the same name
  local stamp
  stamp=$venv/.done-$(cksum <<<"$1" | cut -d' ' -f1)
  shift
  [ -e "$stamp" ] || { "$@" >&2 && touch "$stamp"; }
}
pip() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }
create() {
  "$python" -m venv "$venv" || { echo "Python's venv module is needed. On Debian: apt install python3-venv"; return 1; }
  pip 'pip>=25.1' || return  # for --group
  [ -z "$own_packages" ] ||
    echo "$own_packages" >"$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/own_torch.pth"
}
install_torch() { echo "Installing torch $pinned_torch in $venv (about 3 GB, once)" && pip "torch==$pinned_torch" numpy; }

once created create
for group in "$@"; do
  if [ "$group" != torch ]; then
    # Tools are run from this environment's bin/, so a copy in the user's Python does not count.
    case $group in build | lint) afresh=(--ignore-installed) ;; *) afresh=() ;; esac
    once "$(grep -A9 "^$group = " pyproject.toml | sed '/]/q')" pip "${afresh[@]}" --group "$group"
  elif [ -z "$own_packages" ]; then
    once "torch $pinned_torch" install_torch
  fi
done
echo "$venv"
