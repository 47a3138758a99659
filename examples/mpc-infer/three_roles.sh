#!/usr/bin/env bash
# A dealer, a server and a client under mutual TLS: three_roles.sh TLLM KEYS_FOLDER
set -euo pipefail
tllm=$1 keys=$2

# A service prints its address once it is ready. Port 0 is any free one.
address() { read -r line && cut -d '"' -f 4 <<< "$line"; }

# Here the roles share a folder. Apart, each makes its own key and sends only its .crt file.
for role in dealer server client; do
  "$tllm" mpc-infer certificates --role $role --out "$keys" --force > /dev/null
done
export OMP_NUM_THREADS=1

exec 3< <(exec "$tllm" mpc-infer dealer --listen 127.0.0.1:0 --identity "$keys/dealer.pem" --sessions 1)
started=$!
trap 'kill $started 2> /dev/null || true' EXIT
dealer=$(address <&3)

exec 4< <(exec "$tllm" mpc-infer serve --model distilbert/distilgpt2 --listen 127.0.0.1:0 \
  --dealer "$dealer" --identity "$keys/server.pem" --sessions 1)
started+=" $!"
server=$(address <&4)

echo "My doctor told me that I should" \
  | "$tllm" mpc-infer query --prompt-file - --max-new-tokens 8 --server "$server" \
    --dealer "$dealer" --identity "$keys/client.pem"
cat <&3 > /dev/null
cat <&4 > /dev/null
