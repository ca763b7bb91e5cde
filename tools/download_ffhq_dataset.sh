#!/usr/bin/env bash
# Downloads the first COUNT images of FFHQ (Karras, Laine and Aila; CC BY-NC-SA 4.0) into data/ffhq,
# from a mirror on Hugging Face. MIRROR=URL names another source.
set -euo pipefail
source "$(dirname "$0")/download_common.sh"

count=${1:-1000}
[[ $count =~ ^[1-9][0-9]{0,4}$ && $count -le 70000 && $# -le 1 ]] ||
    fail "usage: $0 [COUNT], from 1 to 70000 (default: 1000)"
export MIRROR=${MIRROR:-https://huggingface.co/datasets/marcosv/ffhq-dataset/resolve/505f94e2ecc6db64e967e8e6c8e2c2079ea0876b}
export TARGET=$DATA_DIR/ffhq

# There is no list of digests to check against, but each chunk of a PNG has its own checksum.
is_image() {
    python3 - "$1" <<'PYTHON'
import struct, sys, zlib
data = open(sys.argv[1], "rb").read()
good = data.startswith(b"\x89PNG\r\n\x1a\n") and data[16:24] == struct.pack(">II", 1024, 1024)
at, kind = 8, b""
while good and at < len(data):
    end = at + 8 + int.from_bytes(data[at : at + 4], "big")
    good = data[end : end + 4] == struct.pack(">I", zlib.crc32(data[at + 4 : end]))
    at, kind = end + 4, data[at + 4 : at + 8]
sys.exit(not (good and kind == b"IEND"))
PYTHON
}

locate() { printf -v file '%s/%02d000/%05d.png' "$TARGET" $(($1 / 1000)) "$1"; }

fetch_image() {
    locate "$1"
    mkdir -p "$(dirname "$file")"
    # Exit status 255 makes xargs stop: a quota page would answer every later request too.
    fetch "$MIRROR/Part$(($1 / 10000 + 1))/${file##*/}" "$file" is_image --silent --show-error || exit 255
    echo
}
export -f fetch is_image locate fetch_image

missing=()
for ((number = 0; number < count; number++)); do
    locate "$number"
    [[ -f $file ]] || missing+=("$number")
done

if ((${#missing[@]})); then
    need_space $((${#missing[@]} * 1400000))
    have=$((count - ${#missing[@]}))
    printf '%s\n' "${missing[@]}" | xargs -n 1 -P 4 bash -c 'fetch_image "$1"' - |
        while read -r; do printf '\r%d of %d images ' $((++have)) "$count" >&2; done ||
        fail "the download failed. Run this again to go on from where it stopped."
    echo >&2
fi

locate 0
[[ $(md5_of "$file") == ddeaeea6ce59569643715759d537fd1b ]] ||
    echo "Warning: 00000.png differs from the official file, so this mirror is not an exact copy." >&2
echo "$count images of FFHQ are in $TARGET."
