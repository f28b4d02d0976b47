#!/bin/bash
# Runs a training command, and returns only once all of its processes have ended.
#
# `llamafactory-cli` and `swift` die at once on SIGTERM, while their ranks are still saving. A scheduler or a
# container would take that for the end of the job, and kill the ranks.
set -o pipefail
trap : TERM  # handled, not ignored, so that the command starts with the default
trap '' USR1 # inherited: the launchers ignore it, and the ranks take it over when the loop starts
# Every process of the run holds the pipe, so `cat` is the last to end.
"$@" 2>&1 | (trap '' TERM && exec cat)
