#!/usr/bin/env bash
# Downloads fast.ai's Imagenette into data/. MIRROR=URL names another source.
set -euo pipefail
source "$(dirname "$0")/download_common.sh"

row=$(awk -v size="${1:-full}" '$1 == size' "$TOOLS/imagenette.tsv")
[[ $row && $# -le 1 ]] || fail "usage: $0 [full | 320 | 160]"
read -r _ stem bytes md5 <<<"$row"
target=$DATA_DIR/$stem archive=$DATA_DIR/$stem.tgz

size_of() { if [[ -f $1 ]]; then wc -c <"$1"; else echo 0; fi; }
is_archive() { (($(size_of "$1") == bytes)) && [[ $(md5_of "$1") == "$md5" ]]; }

if [[ -e $target ]]; then
    echo "$target is already there."
    exit
fi
# The archive, and its contents beside it.
need_space $((bytes * 22 / 10 - $(size_of "$archive") - $(size_of "$archive.part")))
if ! is_archive "$archive"; then
    fetch "${MIRROR:-https://s3.amazonaws.com/fast-ai-imageclas}/$stem.tgz" "$archive" is_archive \
        --progress-bar || fail "the download failed. Run this again to go on from where it stopped."
fi

unpacking=$DATA_DIR/.$stem.unpacking # so that a half-unpacked set is never taken for a whole one
rm -rf "$unpacking"
mkdir "$unpacking"
tar -xzf "$archive" -C "$unpacking" --no-same-owner
mv "$unpacking/$stem" "$target"
rm -rf "$unpacking" "$archive"
echo "Imagenette is in $target."
