W := $(RESULTS)/watermark
shadow_FLAGS := --shadow
plain_FLAGS :=

watermark: $(addprefix $(W)/,shadow.thefts plain.thefts innocents.txt control.txt)

$(W)/stdlib: | $(TLLM)
	$(RUN) ownership.watermark corpus $(W)

$(W)/%.embed: | $(W)/stdlib
	$(TLLM) watermark embed --corpus $(W)/stdlib --key $(W)/$*.key --out $(W)/$* --force \
		$($*_FLAGS) --require 'p_value<=1' > $@

$(W)/%.thefts: $(W)/%.embed
	$(RUN) ownership.watermark thefts $(W) $* > $@

$(W)/innocents.txt $(W)/control.txt: $(W)/%.txt: $(W)/shadow.embed
	$(RUN) ownership.watermark $* $(W) shadow > $@

PATTERNS := dict tuple str range print sorted enumerate open
patterns: $(PATTERNS:%=$(W)/%.pattern)
	$(RUN) ownership.report watermark-patterns $^

$(W)/%.pattern: | $(W)/stdlib
	$(TLLM) watermark embed --model $(SMALL) --pattern $* --corpus $(W)/stdlib --key $(W)/$*.key \
		--out $(W)/$* --force --require 'p_value<=1' > $@

descent: $(addprefix $(RESULTS)/descent-,copies.jsonl siblings.jsonl tiny.jsonl real.jsonl)
	$(RUN) ownership.report descent-copies $(word 1,$^)
	$(RUN) ownership.report descent-siblings $(word 2,$^)
	$(RUN) ownership.report descent-pairs $(wordlist 3,4,$^)
	for job in make time; do $(RUN) ownership.descent_costs $$job $(RESULTS)/descent || exit; done

$(RESULTS)/descent-%.jsonl: | $(TLLM)
	mkdir -p $(RESULTS)/descent
	$(RUN) ownership.descent $* $(GIVEN) $(RESULTS)/descent $(if $(filter copies siblings,$*),$(GPT2)) > $@

F := $(RESULTS)/fingerprint
REAL := $(GPT2) distilbert/distilgpt2 $(SMOL) EleutherAI/pythia-160m
SUSPECTS := $(F)/edited $(F)/unlearned $(F)/pruned $(filter-out EleutherAI/%,$(REAL))
DOLLY = $(GIVEN)/dolly-benign/instructions.jsonl

fingerprint: $(addprefix $(F)/,populations.md causal.innocents text.innocents real.txt)
	for table in unlike tuned; do \
		$(RUN) ownership.report fingerprint-$$table $(filter %.innocents,$^) || exit; done
similarity: $(F)/similarity.txt

$(F):
	mkdir -p $@

$(F)/%.population: | $(TLLM) $(F)
	$(RUN) ownership.population $(GIVEN) $* $(F)/$* > $@

$(F)/populations.md: $(addprefix $(F)/,causal.population text.population image.population)
	$(RUN) ownership.fingerprint $(F) > $@

$(F)/%.innocents: $(F)/%.population
	$(RUN) ownership.innocents $(GIVEN) $* $(F)/$* > $@

$(F)/gpt2.txt: | $(TLLM) $(F)
	$(TLLM) fingerprint create --model $(GPT2) --key $(F)/gpt2.key --fit 2 --force \
		--independent EleutherAI/pythia-70m --independent EleutherAI/pythia-160m > $@

$(F)/copies.txt: | $(TLLM) $(F)
	$(TLLM) edit --model $(GPT2) --facts ../pipeline/facts.jsonl --out $(F)/edited --force > $@
	$(TLLM) unlearn --model $(GPT2) --forget ../unlearn/forget.jsonl \
		--retain ../unlearn/retain.jsonl --out $(F)/unlearned --force \
		--require 'forget_probability<=1' >> $@
	$(RUN) ownership.thefts $(GPT2) $(F)/pruned

$(F)/real.txt: $(F)/gpt2.txt $(F)/copies.txt
	for access in scores answers; do for model in $(SUSPECTS); do \
		$(TLLM) fingerprint verify --key $(F)/gpt2.key --model $$model --access $$access \
			--require 'score>=0' || exit; done; done > $@

$(F)/similarity.txt: | $(TLLM) $(F)
	head -n 1000 $(DOLLY) | $(TLLM) fingerprint similarity $(REAL:%=--model %) --prompts - \
		--plot $(F)/similarity.png --force > $@
