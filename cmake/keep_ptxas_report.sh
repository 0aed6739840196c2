#!/bin/sh
# Runs an nvcc command line and keeps its messages beside the object file, as <object>.ptxas.
# The terminal sees only those that are not ptxas's routine statistics.
for argument; do
  [ "${previous-}" = -o ] && report="$argument.ptxas"
  previous=$argument
done
"$@" 2>"$report"
status=$?
grep -Ev '^ptxas info +: [^(]|bytes stack frame' "$report" >&2
exit $status
