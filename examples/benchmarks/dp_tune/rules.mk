# The data is public, so each run gets a fresh budget.
P := $(RESULTS)/dp-tune
PRIVATE = rm -f $(@:.json=.ledger); TLLM_STATE=$$(mktemp -d) \
	$(TLLM) dp-tune --out $(@:.json=) --ledger $(@:.json=.ledger) --force
CANARIES := --model $(MODEL) --data $(P)/text.jsonl --epochs 10 --lora-rank 8

dp-tune: $(addprefix $(P)/,banking-0.5.json banking-8.json grid.md speed.txt plan.png) \
	$(addprefix $(P)/,base.score plain.score private.score)

$(P):
	mkdir -p $@

$(P)/public.jsonl: | $(TLLM) $(P)
	$(RUN) dp_tune.public $(GIVEN) > $@

$(P)/banking-%.json: $(P)/public.jsonl
	$(PRIVATE) --data $(GIVEN)/banking77/train.jsonl --eval-data $< --epsilon $* > $@

$(P)/grid.md: | $(TLLM) $(P)
	$(RUN) dp_tune.grid $(GIVEN) > $@

$(P)/speed.txt: | $(TLLM) $(P)
	$(RUN) dp_tune.speed $(GIVEN) > $@

$(P)/plan.png: | $(TLLM) $(P)
	sed 's/"intent"/"label"/' $(GIVEN)/clinc-topics/train.jsonl \
		| $(TLLM) dp-tune plan --records 8003 --epsilon 8 --proxy - --plot $@ --force > $(P)/plan.json

$(P)/text.jsonl: | $(TLLM) $(P)
	$(RUN) dp_tune.canaries make $(GIVEN) $(P)

$(P)/plain.json: $(P)/text.jsonl
	$(TLLM) align sft $(CANARIES) --lr 2e-3 --batch-size 16 --out $(P)/plain --force > $@

$(P)/private.json: $(P)/text.jsonl
	$(PRIVATE) $(CANARIES) --epsilon 8 > $@

$(P)/base.score: $(P)/text.jsonl
	$(RUN) dp_tune.canaries score $(MODEL) $(P) > $@

$(P)/%.score: $(P)/%.json
	$(RUN) dp_tune.canaries score $(P)/$* $(P) > $@
