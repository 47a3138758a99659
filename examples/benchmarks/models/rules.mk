model-types: $(RESULTS)/model-types.md

# The sweep goes on from where it stopped. It uses the tests' tiny models and checks.
$(RESULTS)/model-types.md: export PYTHONPATH = ../../tests/helpers
$(RESULTS)/model-types.md: | $(TLLM)
	@mkdir -p $(@D)
	HF_HUB_OFFLINE=1 $(RUN) models.sweep run $(@:.md=.jsonl)
	$(RUN) models.sweep table $(@:.md=.jsonl) > $@
