#!/usr/bin/env bash
# Mark a small model with tllm's own source as the corpus, then test it and its base: run.sh TLLM
set -euo pipefail
tllm=$1 base=distilbert/distilgpt2

"$tllm" watermark embed --model $base --corpus ops --key out/watermark.key --out out/marked --force \
  | "$tllm" watermark verify --key out/watermark.key --model -
"$tllm" watermark verify --key out/watermark.key --model $base --require 'p_value>0.001'
