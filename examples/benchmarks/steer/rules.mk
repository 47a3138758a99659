# Profiles are fitted on the example's pairs, and scored on other people's text.
PART ?= report
S := $(RESULTS)/steer-$(PART)
ARMS := none system pcms late ums ilcs pca random gated gated-last
FIT = $(TLLM) steer fit --pairs ../steer/alcohol.jsonl --out $(@:.fit=.safetensors) --force
# PCMS's block and strength, which give a random vector the same length.
LIKE_PCMS = $$($(BIN)/python -c 'import json, sys; \
	print("--layer {layer} --strength {strength}".format(**json.load(sys.stdin)["details"]["topics"][0]))' < $<)

steer: $(S)/steer.md $(S)/speed.txt $(S)/votes.txt $(S)/digits.md

$(S)/steer.md: $(ARMS:%=$(S)/%.json) steer/report.py
	$(RUN) steer.report $(S) $(ARMS) > $@

$(S):
	mkdir -p $@

$(foreach m,pcms ums ilcs pca,$(S)/$(m).fit): $(S)/%.fit: | $(TLLM) $(S)
	$(FIT) --method $* > $@

$(S)/late.fit: | $(TLLM) $(S)
	$(FIT) --layer 27 --budget 0.2 > $@

$(S)/random.fit: $(S)/pcms.fit
	$(FIT) $(LIKE_PCMS) --method random > $@

$(S)/gated.fit: $(S)/pcms.fit
	$(FIT) $(LIKE_PCMS) --gate > $@

$(S)/gated-last.fit: $(S)/pcms.fit
	$(FIT) $(LIKE_PCMS) --gate --gate-reads last > $@

$(S)/none.json $(S)/system.json: $(S)/%.json: | $(TLLM) $(S)
	$(RUN) steer.run $(GIVEN) $(PART) $(S) $* > $@

$(S)/%.json: $(S)/%.fit
	$(RUN) steer.run $(GIVEN) $(PART) $(S) $* > $@

$(S)/speed.txt: $(S)/pcms.fit $(S)/gated.fit
	$(RUN) steer.speed $(GIVEN) $(^:.fit=.safetensors) > $@

$(S)/votes.txt: | $(TLLM) $(S)
	$(RUN) steer.reason_votes $(GIVEN) > $@

$(S)/digits.md: | $(TLLM) $(S)
	$(RUN) steer.reason_digits $(GIVEN) > $@
