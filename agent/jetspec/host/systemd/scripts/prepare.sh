# shellcheck shell=sh
# Waits for memory, which comes back for a while after vLLM exits.
#
# Usage: prepare.sh MEMINFO DROP_CACHES NEED_KIB TRIES [PATIENCE]
# With an empty DROP_CACHES, the page cache is left alone. Otherwise it is dropped before each
# look but the first PATIENCE.

meminfo=$1 drop=$2 need=$3 tries=$4 patience=${5:-0} best=0 still=0

# After ten tries in a row with no gain, no more is coming.
while [ $((tries -= 1)) -ge 0 ] && [ "$still" -lt 10 ]; do
    [ -z "$drop" ] || [ $((patience -= 1)) -ge 0 ] || { sync; echo 3 >"$drop"; }
    free=$(sed -n 's/^MemAvailable: *\([0-9]*\).*/\1/p' "$meminfo")

    # With no figure to read, there is nothing to wait for.
    [ "${free:-$need}" -lt "$need" ] || exit 0

    # Up to 16 MiB is noise.
    if [ "$free" -gt $((best + 16384)) ]; then
        best=$free still=0
    else
        still=$((still + 1))
    fi
    sleep 0.5
done
