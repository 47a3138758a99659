# A run is named MODEL-DATA-COUNT-VARIANT; edit/run.py says what each word means.
RUNS := gpt2-counterfact-100-eamet smollm2-counterfact-100-eamet gpt2-counterfact-20-eamet \
	gpt2-counterfact-1000-eamet gpt2-counterfact-10000-eamet gpt2-zsre-500-eamet \
	$(foreach v,memit alphaedit reference,gpt2-counterfact-100-$(v) gpt2-counterfact-1000-$(v)) \
	$(foreach v,eamet memit alphaedit,gpt2-counterfact-100-paper_$(v)) \
	gpt2-people-100-memit gpt2-people-100-eamet smollm2-people-100-eamet \
	gpt2-groups-100-eamet gpt2-counterfact-10000-unbounded

FAQS := 135M-12 135M-40 135M-100 360M-12
# MODEL-COUNT-SHAPE-HISTORY; edit/bank_run.py says what each word means.
BANK_RUNS := gpt2-10000-grow-batch smollm2-2000-grow-batch \
	$(foreach s,grow fixed,gpt2-500-$(s)-batch gpt2-500-$(s)-rounds gpt2-1000-$(s)-sync)

faq: $(FAQS:%=$(RESULTS)/faq-%.json)

faq-grow: $(FAQS:%=$(RESULTS)/faq-%-grow.json)

# LLAMA_CPP is llama.cpp's source folder, and its programs are on the PATH.
faq-gguf: $(RESULTS)/gguf-135M-12.json $(RESULTS)/gguf-135M-40.json

$(RESULTS)/gguf-%.json: | $(TLLM)
	$(RUN) edit.faq_run $(or $(LLAMA_CPP),$(error Set LLAMA_CPP to llama.cpp's source folder)) $@

$(RESULTS)/faq-%.json: | $(TLLM)
	$(RUN) edit.faq_run $(GIVEN) $@

bank: $(BANK_RUNS:%=$(RESULTS)/bank-%.json)

# SCORING holds flags for edit/statement_score.py, such as --sample 200 --float32.
$(RESULTS)/bank-%.json: | $(TLLM)
	$(RUN) edit.bank_run $(GIVEN) $@ $(SCORING)

edit: $(RESULTS)/edit.png

$(RESULTS)/edit.png: $(RUNS:%=$(RESULTS)/%.json) edit/report.py
	$(RUN) edit.report $(RESULTS) $(filter %.json,$^)

$(RUNS:%=$(RESULTS)/%.json): | $(TLLM)
	$(RUN) edit.run $(GIVEN) $@
