V := $(RESULTS)/vision

$(V)/%/images: | $(TLLM)
	$(RUN) vision.data $* $(GIVEN) $(@D) && touch $@

heads: $(V)/heads.json

$(V)/heads.json: $(V)/fashion/images
	$(TLLM) steer heads --images $(V)/fashion/choose.jsonl --eval-images $(V)/fashion/test.jsonl \
		--out $(V)/heads --force > $@

diffusion: $(V)/deradiff.sweep $(V)/weights.sweep $(V)/diffusion-speed.txt

$(V)/anchor: | $(TLLM)
	$(RUN) vision.diffusion anchor $@

$(V)/%.sweep: | $(V)/anchor
	$(TLLM) steer diffusion --model google/ddpm-cifar10-32 --anchor $(V)/anchor --method $* \
		--sweep 0,0.25,0.5,0.75,1 --scheduler ddim --steps 10 --samples 8 --reward brightness \
		--out $(V)/$* --force > $@

$(V)/diffusion-speed.txt: | $(V)/anchor
	$(RUN) vision.diffusion speed $(V)/anchor > $@

# Seed 0's split chose the defaults, so other seeds are reported.
modalities: $(foreach seed,1 2 3,$(V)/modalities-$(seed).json) $(V)/divergence.txt

$(V)/modalities-%.json: $(V)/stamps/images
	$(TLLM) align modalities --pairs $(V)/stamps/pairs.jsonl --seed $* --out $(V)/modalities-$* \
		--force > $@

$(V)/divergence.txt: | $(TLLM)
	$(RUN) vision.modalities_memory > $@

# A run is named DATA-METHOD. Only AttTok's measures the untuned baselines. All take 76 steps.
ATTRIBUTE_METHODS := atttok text tokens acc acm
attributes: $(foreach d,retina fashion,$(ATTRIBUTE_METHODS:%=$(V)/$(d)-%.attributes))
ROWS = $(V)/$(firstword $(subst -, ,$*))

$(V)/%.attributes: $(V)/retina/images $(V)/fashion/images
	$(TLLM) align attributes --data $(ROWS)/train.jsonl --eval-data $(ROWS)/test.jsonl --tile 192 \
		--method $(lastword $(subst -, ,$*)) --epochs $(if $(filter retina-%,$*),0.56,2) \
		$(if $(filter %-atttok,$*),,--no-baselines) --out $(V)/$* --force > $@
