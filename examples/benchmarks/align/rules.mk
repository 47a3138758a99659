data: $(RESULTS)/data-size.md

$(RESULTS)/data-size.md: | $(TLLM)
	mkdir -p $(@D) && $(RUN) align.data_size $(GIVEN) > $@

N := $(RESULTS)/noise
LOSSES := bounded noisy-sft sft published
noise: $(LOSSES:%=$(N)/%.json)

$(RESULTS)/%/rows: | $(TLLM)
	$(RUN) align.data $* $(GIVEN) $(@D) && touch $@

$(N)/%.json: $(N)/rows
	$(TLLM) align noise --model $(SMALL) --data $(N)/train.jsonl --eval-data $(N)/test.jsonl \
		--loss $* --out $(N)/$* --force > $@

K := $(RESULTS)/masked
masked: $(K)/a2d.json $(K)/refusal.json $(K)/speed.txt

$(K)/%.json: $(K)/rows
	$(TLLM) align masked --data $(K)/train.jsonl --eval-data $(K)/test.jsonl --method $* \
		--steps 300 --batch-size 12 --eval-rows 100 --out $(K)/$* --force > $@

$(K)/speed.txt: $(K)/a2d.json
	$(RUN) align.masked_speed $(K) > $@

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

# The base is first tuned on the three kinds of movie text, so that their shared style is no objective.
E := $(RESULTS)/experts
two_OBJECTIVES := negative plots
three_OBJECTIVES := positive negative plots
apart_OBJECTIVES := negative plots bank
each = $(foreach name,$($*_OBJECTIVES),--$(1) $(name)=$(E)/$(name)$(2))
experts: $(E)/two.sweep $(E)/three.sweep $(E)/apart.sweep $(E)/speed.txt

$(E)/base.json: $(E)/rows
	$(TLLM) align sft --model $(SMALL) --data $(E)/shared.jsonl --epochs 1 --batch-size 16 \
		--out $(E)/base --force > $@

$(E)/%.adapter: $(E)/base.json
	$(TLLM) align sft --model - --data $(E)/$*-expert.jsonl --epochs 1 --batch-size 16 --lr 2e-3 \
		--lora-rank 8 --adapter --out $(E)/$* --force < $< > $@

$(E)/%.bundle: $(three_OBJECTIVES:%=$(E)/%.adapter) $(E)/bank.adapter
	$(TLLM) align experts $(call each,expert) $(call each,reward,-router.jsonl) --steps 20 \
		--batch-size 6 --out $(E)/$* --force > $@

$(E)/%.sweep: $(E)/%.bundle
	$(TLLM) align experts sweep --model - $(call each,reward,-test.jsonl) --limit 50 \
		--plot $(E)/$*.png --force < $< > $@

$(E)/speed.txt: $(E)/three.bundle
	$(RUN) align.experts_speed $(E)/three > $@

R := $(RESULTS)/preferences
preferences: $(R)/dublin.json $(R)/translations.json $(R)/large.txt

$(R)/rankings: | $(TLLM)
	$(RUN) align.preferences_data $(GIVEN) $(R) && touch $@

$(R)/%.json: $(R)/rankings
	$(TLLM) align preferences --rankings $(R)/$*-train.csv --eval-rankings $(R)/$*-test.csv \
		--out $(R)/$*.safetensors --plot $(R)/$*.png --force > $@

$(R)/large.txt: $(R)/rankings
	command time -f '%e s, %M KiB' -o $@ $(TLLM) align preferences --rankings $(R)/large.jsonl \
		--out $(R)/large.safetensors --force > $(R)/large.result
