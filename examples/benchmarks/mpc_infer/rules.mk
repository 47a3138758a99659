# A run is named MODEL-PROTOCOL-SPLIT, or MODEL-PROTOCOL-PROMPT_TOKENS[-SILU].
M := $(RESULTS)/mpc-infer
FAITHFUL := gpt2-soal-test smollm2-soal-test gpt2-baseline-test
COSTED := gpt2-soal-128 smollm2-soal-128 gpt2-soal-512 gpt2-baseline-512 smollm2-soal-128-soal

mpc-infer: $(FAITHFUL:%=$(M)/%.fidelity) $(COSTED:%=$(M)/%.costs) $(M)/product.md
	$(RUN) mpc_infer.silu $(M)/smollm2-soal-128.costs $(M)/smollm2-soal-128-soal.costs

$(M):
	mkdir -p $@

$(M)/%.fidelity: | $(TLLM) $(M)
	$(RUN) mpc_infer.fidelity $(GIVEN) $(subst -, ,$*) > $@

$(M)/%.costs: | $(TLLM) $(M)
	$(RUN) mpc_infer.costs $(GIVEN) $(subst -, ,$*) > $@

$(M)/product.md: | $(TLLM) $(M)
	$(RUN) mpc_infer.product > $@
