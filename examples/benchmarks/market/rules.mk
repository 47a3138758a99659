G := $(RESULTS)/market
market: $(G)/solving.txt

$(G)/solving.txt: | $(TLLM)
	$(BIN)/pip install --quiet --target $(G)/peer --no-deps pygambit==17.0.0b2
	PYTHONPATH=$(G)/peer $(RUN) market.solving $(GIVEN) > $@
