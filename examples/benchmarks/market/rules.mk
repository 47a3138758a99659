G := $(RESULTS)/market
SCHEMES := gradient resample mixture
TYPES := code help licences
market: $(G)/solving.txt $(SCHEMES:%=$(G)/%.entry)

$(G)/solving.txt: $(G)/texts
	$(BIN)/pip install --quiet --target $(G)/peer --no-deps pygambit==17.0.0b2
	PYTHONPATH=$(G)/peer $(RUN) market.run solving $(GIVEN) > $@

$(G)/texts: | $(TLLM)
	$(RUN) market.run texts $(G) && touch $@

# Each incumbent has tuned on one type's text, but none on licences.
$(G)/%.incumbent: $(G)/texts
	$(TLLM) align sft --model $(SMALL) --data $(G)/$*-incumbent.jsonl --steps 40 --batch-size 8 \
		--lr 2e-3 --lora-rank 8 --adapter --out $(G)/$* --force > $@

$(G)/%.entry: $(G)/code.incumbent $(G)/help.incumbent
	$(TLLM) simulate-market enter --model $(SMALL) --incumbent $(G)/code --incumbent $(G)/help \
		$(foreach t,$(TYPES),--data $(t)=$(G)/$(t).jsonl) --scheme $* --platforms 3 --steps 40 \
		--lr 2e-3 --lora-rank 8 --limit 32 --out $(G)/$* --force > $@
