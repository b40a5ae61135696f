#!/bin/sh
# Build one virtual environment for each peer from its pins, and one for this checkout. Needs uv.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
venvs="$HOME/.cache/onceward-bench/venvs"
for pins in "$here"/requirements/*.txt; do
    venv="$venvs/$(basename "$pins" .txt)"
    uv venv --quiet --allow-existing "$venv"
    uv pip sync --quiet --compile-bytecode --python "$venv/bin/python" "$pins"
done
uv venv --quiet --allow-existing "$venvs/onceward"
uv pip install --quiet --compile-bytecode --reinstall-package onceward \
    --python "$venvs/onceward/bin/python" "$here/.."
