#!/usr/bin/env bash
# Runs the CPU kernels' tests with the runtime and every kernel built under a sanitizer.
# Usage: PYTHON=... tools/sanitize.sh address,undefined|thread
set -euo pipefail
cd "$(dirname "$0")/.."

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
compiler=$(command -v g++)
library=$([ "$1" = thread ] && echo libtsan.so || echo libasan.so)
preload="$("$compiler" -print-file-name=$library) $("$compiler" -print-file-name=libstdc++.so)"
[ "$1" = thread ] || preload+=" $("$compiler" -print-file-name=libubsan.so)"
printf '#!/bin/sh\nexec %s -fsanitize=%s -fno-sanitize-recover=all -g1 "$@"\n' "$compiler" "$1" >"$folder/g++"
chmod +x "$folder/g++"
# Only Python itself gets the sanitizer's library, and not the compilers that it starts.
cat >"$folder/unpreload.py" <<'PLUGIN'
import os, subprocess, sys
preload, run = os.environ.pop("LD_PRELOAD"), subprocess.run
def run_preloaded(command, **options):
    if command[0] == sys.executable:
        options["env"] = options.get("env", os.environ) | {"LD_PRELOAD": preload}
    return run(command, **options)
subprocess.run = run_preloaded
PLUGIN

# MLX is not instrumented, so ThreadSanitizer cannot see its own atomics.
export ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1"
CXX= PATH="$folder:$PATH" XDG_CACHE_HOME="$folder" MLX_CPU_CACHE_DIR="$folder" PYTHONPATH="$folder" \
  setarch -R env LD_PRELOAD="$preload" "$PYTHON" -m pytest -q -s -x -p unpreload \
  tests/kernels/test_{cpu,reductions}.py -k "test_cpu.py or CPU or threads" "${@:2}"
