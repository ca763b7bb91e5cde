# Sourced by the download scripts.

TOOLS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
DATA_DIR=$(dirname "$TOOLS")/data

fail() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

need_space() { # bytes
    mkdir -p "$DATA_DIR"
    local free=$(($(df -Pk "$DATA_DIR" | awk 'NR == 2 { print $4 }') * 1024))
    ((free >= $1)) || fail "needs $(($1 / 1000000)) MB free in $DATA_DIR, which has $((free / 1000000)) MB"
}

md5_of() {
    python3 - "$1" <<'PYTHON'
import hashlib, sys
digest = hashlib.md5(usedforsecurity=False)
with open(sys.argv[1], "rb") as file:
    while block := file.read(1 << 20):
        digest.update(block)
print(digest.hexdigest())
PYTHON
}

# fetch URL FILE CHECK [CURL OPTION...]
# FILE appears only once `CHECK path` accepts it. An interrupted download goes on from FILE.part.
fetch() {
    local url=$1 file=$2 check=$3 part=$2.part status attempt
    local curl=(curl --fail --location --connect-timeout 30 --speed-limit 1000 --speed-time 60 "${@:4}")
    for attempt in 0 1 2; do
        if [[ -s $part ]] && "$check" "$part"; then break; fi
        sleep "$attempt"
        status=0
        "${curl[@]}" --continue-at - --output "$part" "$url" || status=$?
        if ((status == 33)); then
            # The reply was not the rest of the file: either all of it, or an error page.
            if "${curl[@]}" --output "$part.new" "$url" && "$check" "$part.new"; then
                mv "$part.new" "$part"
            fi
            rm -f "$part.new"
        elif ((status == 0)) && ! "$check" "$part"; then
            echo "$url: the reply is not the expected file; it may be an error page" >&2
            rm -f "$part"
        fi
    done
    [[ -s $part ]] && "$check" "$part" && mv "$part" "$file"
}
