# Profiles are fitted on the example's pairs, and scored on other people's text.
PART ?= report
S := $(RESULTS)/steer-$(PART)
ARMS := none natural pcms ums ilcs pca random system strong gated
FIT = $(TLLM) steer fit --pairs ../steer/alcohol.jsonl --out $(@:.fit=.safetensors) --force
# PCMS's block and strength, which give a random vector the same length.
LIKE_PCMS = $$($(BIN)/python -c 'import json, sys; \
	print("--layer {layer} --strength {strength}".format(**json.load(sys.stdin)["details"]["topics"][0]))' < $<)

steer: $(S)/costs.md $(S)/steer.md $(S)/speed.txt $(S)/votes.txt

$(S)/steer.md: $(ARMS:%=$(S)/%.json) steer/report.py
	$(RUN) steer.report $(S) $(ARMS) > $@

$(S)/costs.md: | $(TLLM) $(S)
	$(RUN) steer.costs $(GIVEN) $(S) > $@

$(S):
	mkdir -p $@

$(foreach m,natural pcms ums ilcs pca,$(S)/$(m).fit): $(S)/%.fit: | $(TLLM) $(S)
	$(FIT) --method $* > $@

$(S)/strong.fit: | $(TLLM) $(S)
	$(FIT) --budget 0.16 > $@

$(S)/random.fit: $(S)/pcms.fit
	$(FIT) $(LIKE_PCMS) --method random > $@

$(S)/gated.fit: | $(TLLM) $(S)
	$(FIT) --gate > $@

$(S)/none.json $(S)/system.json: $(S)/%.json: | $(TLLM) $(S)
	$(RUN) steer.run $(GIVEN) $(PART) $(S) $* > $@

$(S)/%.json: $(S)/%.fit
	$(RUN) steer.run $(GIVEN) $(PART) $(S) $* > $@

$(S)/speed.txt: $(S)/natural.fit $(S)/gated.fit
	$(RUN) steer.speed $(GIVEN) $(^:.fit=.safetensors) > $@

$(S)/votes.txt: | $(TLLM) $(S)
	$(RUN) steer.reason_votes $(GIVEN) > $@
