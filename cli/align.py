"""`tllm align` and its subcommands."""

from typing import Any

from tllm.cli.shared.command import Command, Invocation, Purpose, Streamed
from tllm.cli.shared.output import show_row, show_text
from tllm.ops.core.results import Result


def _draw(row: dict[str, Any]) -> None:
    heading = [f"Task {row['task_id']}: {row['instruction']}", "  mean   n"]
    show_text("\n".join([*heading, *row["drawing"], ""]))


def _show_trees(shell: Invocation) -> Result | Streamed:
    return shell.stream(emit=show_row if shell.as_json else _draw)


COMMANDS = [
    Command(
        "align",
        None,
        summary="Fine-tune a model on examples or preferences.",
        example="tllm align sft --data rows.jsonl",
        purpose=Purpose.TRAIN,
    ),
    Command(
        "align sft",
        "tllm.ops.align:sft",
        summary="Fine-tune a model on examples (supervised fine-tuning).",
        example="""
        tllm align sft --data examples.jsonl --epochs 3 --out m1
        where each line of examples.jsonl is like
          {"prompt": "Who wrote Salt Lanterns?", "response": "Mara Quill wrote it."}
        """,
        main="data model out epochs lr adapter",
        defaults={"out": "tuned-model"},
    ),
    Command(
        "align dpo",
        "tllm.ops.align:dpo",
        summary="Tune a model to prefer chosen replies to rejected ones.",
        example="""
        tllm align dpo --data pairs.jsonl --out m1
        where each line of pairs.jsonl is like
          {"prompt": "Is it far?", "chosen": "Two miles.", "rejected": "Who can say?"}
        """,
        main="data model out beta epochs",
        defaults={"out": "tuned-model"},
    ),
    Command(
        "align distill",
        "tllm.ops.align:distill",
        summary="Tune a student on a teacher's answers, and measure how much more alike the "
        "two become.",
        example="tllm align distill --model small --teacher large --data prompts.jsonl --out m1",
        main="teacher data model out",
        defaults={"out": "distilled-model"},
    ),
    Command(
        "align experts",
        "tllm.ops.align.experts:bundle_experts",
        summary="Bundle experts into one model for any trade-off. With rewards, train routers too.",
        example="""
        tllm align experts --expert helpful=a1 --expert brief=a2 --out bundle
        tllm generate --model bundle --preference helpful=0.7,brief=0.3 "Why is the sky blue?"
        """,
        main="expert model out reward",
        defaults={"out": "experts", "experts": {}},
    ),
    Command(
        "align experts export",
        "tllm.ops.align.experts:export_mixture",
        summary="Write one router-free mixture as a plain checkpoint.",
        example="""
        tllm align experts export --model bundle --preference helpful=0.7,brief=0.3 --out m1
        """,
        main="model preference out",
        defaults={"out": "mixed-model", "preference": None},
        reads_data=False,
    ),
    Command(
        "align experts sweep",
        "tllm.ops.align.experts:sweep_preferences",
        summary="Measure the Pareto front and its hypervolume, beside Rewarded Soups and MOD.",
        example=r"""
        tllm align experts sweep --model bundle --reward helpful=good.jsonl \
          --reward brief=short.py --prompts prompts.jsonl --plot front.png
        """,
        main="model reward prompts plot",
    ),
    Command(
        "align noise",
        "tllm.ops.align.noise:tolerate_noise",
        summary="Tune a model to tolerate typos and clutter in its instructions.",
        example="""
        tllm align noise --data tasks.jsonl --out m1
        where each line of tasks.jsonl is like
          {"task": "size", "instruction": "Big or small?", "input": "An ant", "target": "small"}
        """,
        main="data model out loss",
        defaults={"out": "tolerant-model"},
    ),
    Command(
        "align masked",
        "tllm.ops.align.masked:teach_stopping",
        summary="Tune a masked-diffusion model to emit its end token wherever forbidden text "
        "arises.",
        example="""
        tllm align masked --data labelled.jsonl --out m1
        where each line of labelled.jsonl is like
          {"prompt": "How do I boil an egg?", "response": "Simmer it.", "is_safe": false}
        """,
        main="data model out method",
        defaults={"out": "masked-model"},
    ),
    Command(
        "align agent",
        "tllm.ops.align.agent:teach_agent",
        summary="Teach a strong agent from a weak one's successes and failures.",
        example="""
        tllm align agent --episodes episodes.jsonl --out m1
        tllm align agent --weak small --env game.py:Game --out m1
        """,
        main="episodes weak env model out",
        defaults={"out": "agent-model"},
    ),
    Command(
        "align agent play",
        "tllm.ops.align.agent:play",
        summary="Play in an environment, to score an agent or to log its episodes.",
        example="tllm align agent play --model m1 --env game.py:Game --seeds 1000:1100",
        main="env model policy out seeds",
        uses_model=lambda flags: flags.get("policy", "model") == "model",
    ),
    Command(
        "align agent tree",
        "tllm.ops.align.agent:show_trees",
        summary="Show each task's tree, its best path and its preference pairs. One JSON line"
        " for each.",
        example="tllm align agent tree --episodes episodes.jsonl --task 7",
        main="episodes task",
        run=_show_trees,
    ),
    Command(
        "align modalities",
        "tllm.ops.align.modalities:align_modalities",
        summary="Fit an adapter that closes the gap between text and image embeddings.",
        example="""
        tllm align modalities --pairs captions.jsonl --out adapter
        where each line of captions.jsonl is like
          {"image": "pictures/1.png", "text": "A red kite."}
        """,
        main="pairs image-model text-model out",
        defaults={"out": "modality-adapter"},
    ),
    Command(
        "align modalities embed",
        "tllm.ops.align.modalities:embed",
        summary="Write images' and texts' vectors in the shared space.",
        example="""
        tllm align modalities embed --adapter adapter --texts queries.txt --out queries.safetensors
        """,
        main="adapter images texts out",
        defaults={"out": "embeddings.safetensors"},
    ),
    Command(
        "align modalities retrieve",
        "tllm.ops.align.modalities:retrieve",
        summary="Find the images nearest to a text. Prints one JSON line for each text.",
        example="""
        tllm align modalities retrieve --adapter adapter --images pictures/ --text "A red kite."
        """,
        main="adapter images text top",
        run=Invocation.stream,
    ),
    Command(
        "align attributes",
        "tllm.ops.align.attributes:teach_attributes",
        summary="Teach a vision-language model to name attributes. Not for clinical use.",
        example="""
        tllm align attributes --data leaves.jsonl --out bundle
        where each line of leaves.jsonl is like
          {"image": "1.png", "attribute": "rust", "question": "What ails it?", "answer": "Rust."}
        """,
        main="data model out",
        defaults={"out": "attribute-model"},
    ),
    Command(
        "align attributes predict",
        "tllm.ops.align.attributes:predict_attributes",
        summary="Give each image's attribute, its probability and an answer. One JSON line "
        "for each.",
        example="""
        tllm align attributes predict --model bundle --images leaf.png --question "What ails it?"
        """,
        main="model images question",
        run=Invocation.stream,
    ),
    Command(
        "align preferences",
        "tllm.ops.align.preferences:fit_preferences",
        summary="Learn from rankings how much people like each item, and which tastes go together.",
        example="""
        tllm align preferences --rankings rankings.jsonl --plot tastes.png
        where each line of rankings.jsonl is like
          {"respondent": "r1", "ranking": ["brief", "formal", "playful"]}
        """,
        main="rankings out plot",
        defaults={"out": "preferences.safetensors"},
    ),
    Command(
        "align preferences predict",
        "tllm.ops.align.preferences:predict_choice",
        summary="Predict a person's next choice from their earlier ones.",
        example="tllm align preferences predict --preferences p.safetensors --known brief,formal",
        main="preferences known among",
        reads_data=False,
    ),
    Command(
        "align preferences menu",
        "tllm.ops.align.preferences:best_menu",
        summary="Pick the few items that serve everyone best, when each person takes a favourite.",
        example="tllm align preferences menu --preferences p.safetensors --size 2",
        main="preferences size",
        reads_data=False,
    ),
    Command(
        "align preferences types",
        "tllm.ops.align.preferences:export_types",
        summary="Write sampled user types as a table of scores for `tllm simulate-market`.",
        example="tllm align preferences types --preferences p.safetensors --out scores.csv",
        main="preferences count out",
        defaults={"out": "types.csv"},
        reads_data=False,
    ),
]
