#!/bin/bash
# Runs a training command, passes SIGTERM and SIGUSR1 on to all of its processes, and returns once they have all ended.
#
# Slurm or a container may signal only this script. `llamafactory-cli` and `swift` pass nothing on, and die at once on
# SIGTERM, while their ranks are still saving. A scheduler would take that for the end of the job, and kill the ranks.
set -o pipefail

# Prints the ids of the processes below the given ones. It reads /proc, because small images have no `ps` or `pgrep`.
descendants() {
    local children
    children=$(IFS='|' && grep -lsE "^PPid:\s+($*)$" /proc/[0-9]*/status | cut -d/ -f3)
    [ -z "$children" ] || { echo "$children" && descendants $children; }
}

# A signal to the process group would not do: torchrun starts each rank in a group of its own.
forward() {
    stopped=$((128 + $(kill -l "$1")))
    kill -s "$1" $(descendants "$job") 2>/dev/null
}

trap 'forward TERM' TERM
trap 'forward USR1' USR1
trap : INT # Ctrl-C reaches the command directly

# In the background, because bash runs no trap while a command is in the foreground.
(
    trap : TERM INT QUIT # handled, not ignored, so that the command starts with the defaults
    trap '' USR1         # inherited: the launchers ignore it, and the ranks take it over when the loop starts
    # Every process of the run holds the pipe, so `cat` is the last to end.
    "$@" 2>&1 | (trap '' TERM INT && exec cat)
) <&0 &
job=$!

while kill -0 "$job" 2>/dev/null; do wait "$job"; done # each signal ends a wait early
wait "$job" || exit "${stopped:-$?}"                   # a launcher reports stopped ranks as a plain failure
