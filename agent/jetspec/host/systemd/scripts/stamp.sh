# shellcheck shell=sh
# Records which of jetspec's commands this start of the unit runs.
#
# Usage: stamp.sh FOLDER NAME "KIND TOKEN"
# FOLDER/NAME then points to "INVOCATION_ID KIND TOKEN".

folder=$1 name=$2 stamp="$INVOCATION_ID $3"

# At boot, vLLM may start before the agent has its folder. The mode is for that folder alone.
# shellcheck disable=SC2174
[ -d "$folder" ] || mkdir -m 755 -p "$folder"

# A symlink, because it appears whole and needs no room on a full /run.
exec ln -sfn "$stamp" "$folder/$name"
