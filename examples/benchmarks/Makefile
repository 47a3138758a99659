# make -C examples/benchmarks edit unlearn steer ... DATA=/path/to/data     (see docs/benchmarks/)
# Each result is a file, so finished work is not repeated. Runs are timed: keep the machine idle.
BIN := ../../.venv/bin
TLLM := $(BIN)/tllm
# Scripts run as modules, from this folder: python -m edit.run
RUN := $(BIN)/python -m
RESULTS ?= results
GIVEN = $(or $(DATA),$(error Set DATA to the data folder; see docs/benchmarks/))
GPT2 := openai-community/gpt2
SMALL := distilbert/distilgpt2
SMOL := HuggingFaceTB/SmolLM2-135M-Instruct
MODEL ?= $(SMALL)
.NOTPARALLEL:
.SECONDARY:
.DELETE_ON_ERROR:

BENCHMARKS := trials model-types data faq faq-grow edit bank unlearn unlearn-rows unlearn-by-name steer dp-tune mpc-infer watermark patterns descent fingerprint similarity \
	masked agent experts heads diffusion modalities attributes market preferences interference keeping memory
.PHONY: all faq-gguf $(BENCHMARKS)
all: $(BENCHMARKS)

include $(wildcard */rules.mk)

$(TLLM):
	$(MAKE) -C ../.. install
