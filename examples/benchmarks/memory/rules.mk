# Each run is a process of its own, whose peak resident memory is set beside its --dry-run.
PEAKS := $(RESULTS)/memory
memory: $(PEAKS)/memory.md $(PEAKS)/scale-model.md

$(PEAKS)/memory.md: memory/peaks.py | $(TLLM)
	mkdir -p $(PEAKS)
	$(RUN) memory.peaks $(PEAKS) > $@

$(PEAKS)/scale-model.md: memory/scale_model.py | $(TLLM)
	mkdir -p $(PEAKS)
	PYTHONPATH=../../tests/helpers $(RUN) memory.scale_model > $@
