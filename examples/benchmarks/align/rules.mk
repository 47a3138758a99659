data: $(RESULTS)/data-size.md

$(RESULTS)/data-size.md: | $(TLLM)
	mkdir -p $(@D) && $(RUN) align.data_size $(GIVEN) > $@

masked: trial-a2d
	$(RUN) align.masked_speed $(RESULTS)/trials/a2d

experts: trial-hoe
	$(RUN) align.experts_speed $(RESULTS)/trials/hoe/bundle

# The weak model has seen 20 solutions. It then explores 180 other tasks, six times each.
A := $(RESULTS)/agent
GAME := --env 'textworld:twc?numLocations=1&numItemsToPutAway=1&includeDoors=0' --max-steps 6
# Lower seeds chose --min-reward and the numbers of tasks and steps, so others are reported.
UNSEEN := 4000:4100
agent: $(addprefix $(A)/,random.json weak.json mcts.json all.json best.json)

$(A)/solutions.jsonl: | $(TLLM)
	$(TLLM) align agent play $(GAME) --policy solution --seeds 500:520 --out $@

$(A)/random.json: $(A)/solutions.jsonl
	$(TLLM) align agent play $(GAME) --policy random --seeds $(UNSEEN) > $@

$(A)/weak.json: $(A)/solutions.jsonl
	$(TLLM) align agent $(GAME) --model $(SMALL) --episodes $< --method all --out $(A)/weak \
		--eval-seeds $(UNSEEN) --force > $@

$(A)/explored.jsonl: $(A)/weak.json
	$(TLLM) align agent play $(GAME) --model - --seeds 180 --samples 6 --temperature 1 --out $@ \
		--force < $<

$(A)/%.json: $(A)/explored.jsonl
	$(TLLM) align agent $(GAME) --model $(SMOL) --no-chat --episodes $< --method $* --steps 90 \
		--batch-size 4 --min-reward 1 --eval-seeds $(UNSEEN) --out $(A)/$* --force > $@

R := $(RESULTS)/preferences
preferences: $(R)/translations.json $(R)/large.txt

$(R)/rankings: | $(TLLM)
	$(RUN) align.preferences_data $(GIVEN) $(R) && touch $@

$(R)/%.json: $(R)/rankings
	$(TLLM) align preferences --rankings $(R)/$*-train.csv --eval-rankings $(R)/$*-test.csv \
		--out $(R)/$*.safetensors --plot $(R)/$*.png --force > $@

$(R)/large.txt: $(R)/rankings
	command time -f '%e s, %M KiB' -o $@ $(TLLM) align preferences --rankings $(R)/large.jsonl \
		--out $(R)/large.safetensors --force > $(R)/large.result
