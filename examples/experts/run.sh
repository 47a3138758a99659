#!/bin/sh
# Two adapters become one bundle, which then writes at three trade-offs: run.sh TLLM
set -e
mkdir -p out
for topic in sea garden; do
    sed 's/.*/{"text": "&"}/' "examples/experts/$topic.txt" > "out/$topic.jsonl"
    $1 align sft --model distilbert/distilgpt2 --data "out/$topic.jsonl" --steps 12 --lora-rank 4 \
        --adapter --out "out/$topic" --force
done
rewards="--reward sea=out/sea.jsonl --reward garden=out/garden.jsonl"
$1 align experts --expert sea=out/sea --expert garden=out/garden $rewards --steps 3 \
    --batch-size 3 --out out/experts --force |
    $1 align experts sweep --model - $rewards --parts 2 --plot out/front.png --force
for preference in sea=1 sea=0.5,garden=0.5 garden=1; do
    $1 generate --model out/experts --preference $preference --max-new-tokens 16 "This morning"
done
