# One fair trial for each paper. A module's docstring is its design, fixed before it first ran.
TRIALS := $(filter-out trial,$(basename $(notdir $(wildcard trials/*.py))))
trials: $(TRIALS:%=trial-%)

# Mixed precision halves the time on a CPU that has bfloat16. On another, give BFLOAT16=0.
BFLOAT16 ?= 1
trial-%: | $(TLLM)
	TLLM_CPU_BFLOAT16=$(BFLOAT16) $(RUN) trials.$* $(GIVEN) $(RESULTS)/trials/$*

trial-liteguard: $(addprefix $(RESULTS)/fingerprint/,causal.population image.population)
trial-pcms: $(foreach arm,none pcms ums ilcs pca,$(RESULTS)/steer-report/$(arm).json)
trial-soal: $(foreach protocol,soal baseline,$(RESULTS)/mpc-infer/smollm2-$(protocol)-128.costs)
