#!/usr/bin/env bash
# Builds a copy of the package with the Python of arm_python.sh, and runs pytest on it.
# Usage: tools/arm_tests.sh FOLDER [PYTEST_ARGUMENT...]
set -euo pipefail
root=$(realpath "$1")
python=$root/usr/bin/python
shift
cd "$(dirname "$0")/.."
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
tar -c --exclude='*.so' shmloader tests tools setup.py setup.cfg pyproject.toml README.md LICENSE NOTICE |
    tar -x -C "$copy"
"${PYTHON:-python3}" -m compileall -q "$copy/shmloader" "$copy/tests"
cd "$copy"
unset PYTHONPATH

headers=$root/usr/include/$(readlink "${python}3")
# With a fixed seed, a file that is in two extensions has one record of coverage.
CPPFLAGS="--sysroot=$root -I$headers -g0 --coverage -frandom-seed=0" \
    "$python" setup.py -q build_ext --inplace
# An extension that does not compile is only a warning, and its tests would be skipped.
"$python" -m shmloader doctor | tee report
grep -q '^NEON  *in use' report
grep -q '^JPEG test.*natively, and matches' report

if (($#)); then
    "$python" -m pytest -q "$@"
    exit
fi

# Python is slow under emulation, so these are the tests that run much C for little Python.
find build -name '*.gcda' -delete
chosen='(no_match and 190) or (both_orders and 224) or (full_blocks and 7-) or many_draws'
chosen+=' or rounds_otherwise or gaussian'
"$python" -m pytest -q --assert=plain -k "test_vector_kernels or not plain and ($chosen)" \
    tests/imaging/test_{vector_kernels,native,native_runs,png_decoder,lazy_augmentation}.py

# Plain C passes the same tests, so make sure that every line of NEON code has run.
find build -name '*_neon.gcno' -exec aarch64-linux-gnu-gcov --no-output {} + |
    grep -A1 "_neon.c'" | tee report
if grep ^Lines report | grep -qv ':100.00%'; then
    echo "Some NEON code did not run." >&2
    exit 1
fi
