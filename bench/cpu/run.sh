#!/bin/sh
# Builds the benchmark against the oneDNN under $ONEDNN, and runs it with the arguments.
set -e
: "${ONEDNN:?set ONEDNN to a prefix that holds oneDNN, such as a conda environment}"
export CGO_CFLAGS="-O2 -I$ONEDNN/include" CGO_LDFLAGS="-L$ONEDNN/lib -Wl,-rpath,$ONEDNN/lib"
exec go run -C "$(dirname "$0")" . "$@"
