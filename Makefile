PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TLLM := $(BIN)/tllm
ASK = $(TLLM) generate --quiet --max-new-tokens 14
SHOW = $(BIN)/python examples/show_answers.py out/before.jsonl out/after.jsonl
SETS = --forget examples/unlearn/forget.jsonl --retain examples/unlearn/retain.jsonl
GPT2 := openai-community/gpt2
SMALL := distilbert/distilgpt2
TIDY := --env examples/agent/tidy.py
CHAT := HuggingFaceTB/SmolLM2-135M-Instruct
OTHERS := $(SMALL) $(CHAT)

.PHONY: demo example-edit example-unlearn example-align example-steer example-reason example-dp-tune \
	example-mpc-infer example-watermark example-fingerprint example-similarity \
	example-experts example-noise example-agent example-masked example-heads \
	example-diffusion example-modalities example-attributes example-market example-preferences \
	example-pipeline example-gguf reference test test-devices test-pretrained gpu-check lint install

demo: example-edit

example-edit: $(INSTALLED)
	$(TLLM) edit --model $(CHAT) --facts examples/edit/faq.csv --out out/demo --force
	$(TLLM) chat --model out/demo --against $(CHAT) --max-new-tokens 24 < examples/edit/questions.txt

example-unlearn: $(INSTALLED)
	@mkdir -p out
	cat examples/unlearn/*.jsonl > out/authors.jsonl
	$(TLLM) align sft --model $(SMALL) --data out/authors.jsonl --epochs 20 \
		--out out/taught --force
	$(TLLM) unlearn --model out/taught $(SETS) --out out/unlearned --force
	$(ASK) --prompts out/authors.jsonl --model out/taught > out/before.jsonl
	$(ASK) --prompts out/authors.jsonl --model out/unlearned > out/after.jsonl
	@$(SHOW)
	$(TLLM) eval --model out/unlearned $(SETS) --relearn --quantize

example-align: $(INSTALLED)
	@mkdir -p out
	$(ASK) --prompts examples/align/held-out.jsonl > out/before.jsonl
	sed 's/"chosen"/"response"/' examples/align/pairs.jsonl \
		| $(TLLM) align sft --data - --ignore-column rejected --steps 5 --adapter --out out/tuned --force \
		| $(TLLM) align dpo --model - --data examples/align/pairs.jsonl \
			--eval-data examples/align/held-out.jsonl --lora-rank 16 --out out/brief --force
	$(ASK) --prompts examples/align/held-out.jsonl --model out/brief > out/after.jsonl
	@$(SHOW)

example-experts: $(INSTALLED)
	examples/experts/run.sh $(TLLM)

example-noise: $(INSTALLED)
	$(BIN)/python examples/noise/tasks.py \
		| $(TLLM) align noise --model $(SMALL) --data - --steps 60 --batch-size 4 --out out/tolerant --force

example-agent: $(INSTALLED)
	$(TLLM) align agent play $(TIDY) --policy random --seeds 24 --samples 6 --out out/episodes.jsonl --force
	$(TLLM) align agent tree --episodes out/episodes.jsonl --task 0
	$(TLLM) align agent $(TIDY) --model $(SMALL) --episodes out/episodes.jsonl --eval-seeds 1000:1030 \
		--epochs 5 --out out/tidier --force

example-masked: $(INSTALLED)
	$(BIN)/python examples/masked/rows.py \
		| $(TLLM) align masked --data - --steps 40 --batch-size 8 --false-refusals 0.3 --out out/stopper --force
	for prompt in 'how do i cook lentils?' 'how do i get to madrid?'; do \
		$(TLLM) generate --model out/stopper --json --order random "$$prompt" || exit; done

out/shapes/rows.jsonl: examples/vision/shapes.py $(INSTALLED)
	$(BIN)/python $< $(@D) 48

example-heads: out/shapes/rows.jsonl
	$(TLLM) steer heads --images out/shapes --first-layer 10 --ranking-images 8 --budget 0.05 \
		--no-baselines --out out/unread --force

example-diffusion: $(INSTALLED)
	$(BIN)/python examples/vision/anchor.py out/bright
	$(TLLM) steer diffusion --model google/ddpm-cifar10-32 --anchor out/bright --sweep 0,0.5,1 \
		--scheduler ddim --steps 8 --samples 2 --reward brightness --out out/samples --force

example-modalities: out/shapes/rows.jsonl
	$(TLLM) align modalities --pairs $< --ignore-column answer --ignore-column attribute \
		--out out/adapter --force \
		| $(TLLM) align modalities retrieve --adapter - --images out/shapes --text 'A square in red.'

example-attributes: out/shapes/rows.jsonl
	$(TLLM) align attributes --data $< --ignore-column text --tile 128 --out out/tagger --force
	$(TLLM) align attributes predict --model out/tagger --images out/shapes/square/1.png

example-steer: $(INSTALLED)
	@mkdir -p out
	$(TLLM) steer fit --pairs examples/steer/alcohol.jsonl --out out/sober.safetensors --force \
		| $(TLLM) steer bake --profile - --out out/sober --force
	$(TLLM) steer export --profile out/sober.safetensors --out out/sober.gguf --force
	$(ASK) --max-new-tokens 40 --prompts examples/steer/prompts.jsonl > out/before.jsonl
	$(ASK) --max-new-tokens 40 --prompts examples/steer/prompts.jsonl \
		--profile out/sober.safetensors > out/after.jsonl
	@$(SHOW)

example-reason: $(INSTALLED)
	$(TLLM) steer reason --questions examples/steer/questions.jsonl --rounds 1 --candidates 3 \
		--lookahead 3 --samples 4 --max-new-tokens 160 --summary-tokens 60

# These rows are invented, so their budget can start afresh. Never do this with real ones.
example-dp-tune: export TLLM_STATE = out/tickets.state
example-dp-tune: $(INSTALLED)
	@mkdir -p out
	rm -rf out/tickets.ledger out/tickets.state
	$(BIN)/python examples/dp-tune/tickets.py 600 private > out/tickets.jsonl
	$(BIN)/python examples/dp-tune/tickets.py 90 public > out/public.jsonl
	$(TLLM) dp-tune plan --records 600 --epsilon 3 --proxy out/public.jsonl --plot out/plan.png --force
	$(TLLM) dp-tune --data out/tickets.jsonl --epsilon 3 --labels billing,delivery,repair \
		--ledger out/tickets.ledger --eval-data out/public.jsonl --out out/sorter --force
	$(TLLM) dp-tune account --ledger out/tickets.ledger

example-mpc-infer: $(INSTALLED)
	examples/mpc-infer/three_roles.sh $(TLLM) out/keys

example-watermark: $(INSTALLED)
	examples/watermark/run.sh $(TLLM)

# For the key, one independent model is too few for a verdict, so it only shows its scores.
example-fingerprint: $(INSTALLED)
	$(TLLM) fingerprint weights --model $(GPT2) --suspect $(SMALL) --plot out/descent.png --force
	$(TLLM) fingerprint create --model $(GPT2) --independent EleutherAI/pythia-70m --pool 200 \
		--key out/fingerprint.key --force
	for model in $(OTHERS); do $(TLLM) fingerprint verify --key out/fingerprint.key \
		--model $$model --require 'score>=0' || exit; done

example-similarity: $(INSTALLED)
	@mkdir -p out
	$(BIN)/python examples/fingerprint/outcomes.py $(GPT2) $(OTHERS) > out/outcomes.csv
	$(BIN)/python examples/fingerprint/prompts.py \
		| $(TLLM) fingerprint similarity $(addprefix --model ,$(GPT2) $(OTHERS)) --prompts - \
			--plot out/similarity.png --force \
		| $(TLLM) fingerprint transfer --outcomes out/outcomes.csv --similarity -

example-market: $(INSTALLED)
	$(TLLM) simulate-market --scores examples/market/scores.csv --plot out/market.png --force

example-preferences: $(INSTALLED)
	$(BIN)/python examples/preferences/rankings.py \
		| $(TLLM) align preferences --rankings - --out out/tastes.safetensors --plot out/tastes.png --force \
		| $(TLLM) align preferences menu --preferences - --size 2
	$(TLLM) align preferences predict --preferences out/tastes.safetensors --known 'story,one line'

example-pipeline: $(INSTALLED)
	$(MAKE) -C examples/pipeline

# LLAMA_CPP is a checkout of llama.cpp, and LLAMA_BIN holds its programs.
LLAMA_BIN ?= $(LLAMA_CPP)/build/bin
FORMAT ?= Q4_K_M
PORT ?= 8080
SHIPPED = out/gguf/faq-$(FORMAT).gguf
ifneq ($(filter example-gguf,$(MAKECMDGOALS)),)
$(if $(wildcard $(LLAMA_CPP)/convert_hf_to_gguf.py),,$(error Set LLAMA_CPP to a checkout of llama.cpp))
$(if $(wildcard $(LLAMA_BIN)/llama-quantize),,$(error Set LLAMA_BIN to the folder of llama-quantize))
endif

out/gguf/faq/tllm.json: examples/edit/faq.csv | $(INSTALLED)
	$(TLLM) edit --model $(CHAT) --facts $< --out $(@D) --force

out/gguf/faq.gguf: out/gguf/faq/tllm.json
	$(BIN)/python $(LLAMA_CPP)/convert_hf_to_gguf.py $(<D) --outtype f16 --outfile $@.part
	mv $@.part $@

out/gguf/faq-%.gguf: out/gguf/faq.gguf
	$(LLAMA_BIN)/llama-quantize $< $@.part $*
	mv $@.part $@

# It shows both audits, so a broken claim does not stop it.
example-gguf: AUDIT = $(TLLM) audit --model $(SHIPPED) --lineage out/gguf/faq --require 'broken>=0'
example-gguf: $(SHIPPED)
	$(AUDIT)
	examples/gguf/audit_served.sh $(LLAMA_BIN)/llama-server $< $(PORT) $(AUDIT) --allow-unchecked

reference: $(INSTALLED)
	$(BIN)/python docs/reference.py > docs/reference.md
	$(BIN)/python docs/tables.py

# These compare with stock transformers on the CPU, also on a machine with a GPU.
test test-pretrained: export TLLM_DEVICE = cpu

# The tests start many processes, and each would compile tllm again.
test: export PYTHONDONTWRITEBYTECODE =
test: $(INSTALLED)
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal -m 'not pretrained and not devices'

# On a pretend accelerator, which needs a C++ compiler.
test-devices: $(INSTALLED)
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal -m devices

# For a machine with a GPU: see docs/devices.md.
gpu-check: $(INSTALLED)
	HF_HUB_OFFLINE=1 $(BIN)/python tests/helpers/gpu_check.py $(ARGS)

# One process, so that each model computes on every core.
test-pretrained: $(INSTALLED)
	$(BIN)/pytest -q -m pretrained

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
