#!/usr/bin/env bash
# Installs a Python for 64-bit Arm in FOLDER. FOLDER/usr/bin/python runs it under qemu.
# It unpacks Debian's arm64 packages and PyPI's wheels, and changes nothing outside FOLDER.
# Usage: tools/arm_python.sh FOLDER REQUIREMENT...
set -euo pipefail
for program in apt-get qemu-aarch64 aarch64-linux-gnu-gcc; do
    if ! command -v $program >/dev/null; then
        echo "$program is missing. On Debian: apt install qemu-user gcc-aarch64-linux-gnu" >&2
        exit 1
    fi
done
mkdir -p "$1"/{apt/lists/partial,apt/archives/partial,usr/lib}
root=$(cd "$1" && pwd)
shift

# With an empty list of installed packages, apt also downloads all that these depend on.
: >"$root/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
    -o "Dir::State::Lists=$root/apt/lists" -o "Dir::State::status=$root/apt/status"
    -o "Dir::Cache=$root/apt" -o Debug::NoLocking=true)
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends \
    python3 libpython3-dev libjpeg-dev libstdc++6
ln -sfn usr/lib "$root/lib"
for package in "$root"/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$root"
done
rm -r "$root/apt"

# -0 makes this script sys.executable, so child processes start without binfmt_misc.
cat >"$root/usr/bin/python" <<'END'
#!/usr/bin/env bash
self=$(realpath "$0")
exec qemu-aarch64 -cpu neoverse-n1 -L "${self%/usr/bin/*}" -0 "$self" "${self}3" "$@"
END
chmod +x "$root/usr/bin/python"

# These run on the host, because emulation is slow. The bytecode helps if the two versions are equal.
name=$(readlink "$root/usr/bin/python3")
"${PYTHON:-python3}" -m pip install --quiet --upgrade --no-compile --only-binary :all: \
    --target "$root/usr/lib/python3/dist-packages" --python-version "${name#python}" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$@"
"${PYTHON:-python3}" -m compileall -qq -x '/tests?/' "$root/usr/lib/python3" "$root/usr/lib/$name" || true
