#!/bin/sh
# Serve a GGUF file with llama.cpp on this machine, audit its replies, and stop the server.
# Usage: audit_served.sh LLAMA_SERVER FILE PORT AUDIT_COMMAND...
set -eu
server=$1 file=$2 port=$3
shift 3

"$server" --model "$file" --host 127.0.0.1 --port "$port" --ctx-size 1024 --parallel 1 \
    > "$file.log" 2>&1 &
started=$!
trap 'kill "$started" 2> /dev/null || true' EXIT
trap 'exit 130' INT TERM
until grep -q 'is listening' "$file.log"; do
    kill -0 "$started" 2> /dev/null || { tail -n 5 "$file.log" >&2; exit 1; }
    sleep 1
done

"$@" --endpoint "http://127.0.0.1:$port/v1" --concurrency 1
