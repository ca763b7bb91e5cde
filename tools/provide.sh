#!/usr/bin/env bash
# Prints the path of PROGRAM: the one on PATH, or else conda-forge's, which it installs here.
# Usage: tools/provide.sh PROGRAM CONDA_PACKAGE
set -euo pipefail
program=$1 package=$2
prefix=$(cd "$(dirname "$0")/.." && pwd)/.venv-conda/$program

# Run, not just looked up: pyenv has a stub for every version, chosen or not.
if "$program" --version >/dev/null 2>&1; then
    command -v "$program"
    exit
fi
if [[ ! -x $prefix/bin/$program ]]; then
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "Put $program on PATH, or install micromamba to have it fetched." >&2
        exit 1
    fi
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$package" >&2
fi
echo "$prefix/bin/$program"
