V := $(RESULTS)/vision

$(V)/%/images: | $(TLLM)
	$(RUN) vision.data $* $(GIVEN) $(@D) && touch $@

heads: $(V)/heads.json

$(V)/heads.json: $(V)/fashion/images
	$(TLLM) steer heads --images $(V)/fashion/choose.jsonl --eval-images $(V)/fashion/test.jsonl \
		--out $(V)/heads --force > $@

diffusion: $(V)/diffusion-speed.txt

$(V)/diffusion-speed.txt: | $(TLLM)
	mkdir -p $(V) && $(RUN) vision.diffusion > $@

modalities: $(V)/divergence.txt

$(V)/divergence.txt: | $(TLLM)
	mkdir -p $(V) && $(RUN) vision.modalities_memory > $@

attributes: $(V)/retina.attributes $(V)/fashion.attributes

# Both take 76 steps.
$(V)/%.attributes: $(V)/%/images
	$(TLLM) align attributes --data $(V)/$*/train.jsonl --eval-data $(V)/$*/test.jsonl --tile 192 \
		--method atttok --epochs $(if $(filter retina,$*),0.56,2) --out $(V)/$*-bundle --force > $@
