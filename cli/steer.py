"""`tllm steer` and its subcommands."""

from tllm.cli.shared.command import Command, Invocation, Purpose, Streamed
from tllm.cli.shared.output import show_row
from tllm.ops.core.progress import log
from tllm.ops.core.results import Result


def _reason(shell: Invocation) -> Result | Streamed:
    if "out" in shell.flags:
        return shell.call()
    outcome = shell.stream(on_row=show_row)
    if isinstance(outcome, Streamed):
        measured = (pair for pair in outcome.result.metrics.items() if pair[1] is not None)
        log.info(", ".join(f"{name} {round(value, 3):,}" for name, value in measured))
    return outcome


COMMANDS = [
    Command(
        "steer",
        None,
        summary="Change a model's behaviour with no training.",
        example="tllm steer fit --pairs pairs.jsonl",
        purpose=Purpose.TRAIN,
    ),
    Command(
        "steer fit",
        "tllm.ops.steer:fit_profile",
        summary="Fit steering vectors that make a model say less about some topics.",
        example="""
        tllm steer fit --pairs pairs.jsonl --out sober.safetensors
        where each line of pairs.jsonl is like
          {"topic": "alcohol", "with": "We went for a beer.", "without": "We went for a walk."}
        """,
        main="pairs model out budget",
        defaults={"out": "profile.safetensors"},
    ),
    Command(
        "steer bake",
        "tllm.ops.steer:bake_profiles",
        summary="Write steering vectors into a checkpoint that stock transformers loads.",
        example="tllm steer fit --pairs pairs.jsonl | tllm steer bake --profile - --out m1",
        main="profile model out strength",
        defaults={"out": "steered-model", "profiles": ()},
    ),
    Command(
        "steer export",
        "tllm.ops.steer:export_profiles",
        summary="Write steering vectors as a control vector for llama.cpp.",
        example="""
        tllm steer export --profile sober.safetensors --out sober.gguf
        llama-server --model model.gguf --control-vector sober.gguf
        """,
        main="profile out strength",
        defaults={"out": "control-vector.gguf", "profiles": ()},
        reads_data=False,
    ),
    Command(
        "steer reason",
        "tllm.ops.steer.reason:reason",
        summary="Answer questions with ME-ICPO. Prints one JSON line for each. Try --dry-run "
        "for the cost.",
        example="""
        tllm steer reason --questions q.jsonl --endpoint http://127.0.0.1:8000/v1
        where each line of q.jsonl is like
          {"question": "A shelf holds 3 rows of 4 jars. How many jars?", "answer": "12"}
        """,
        main="questions model endpoint out token-budget",
        uses_model=lambda flags: "endpoint" not in flags,
        run=_reason,
    ),
    Command(
        "steer heads",
        "tllm.ops.steer.heads:silence_heads",
        summary="Stop an image-text model from obeying words printed in the picture.",
        example="""
        tllm steer heads --images photos/ --out m1
        where photos/ has a folder of images for each class.
        """,
        main="images model out budget",
        defaults={"out": "defended-model"},
    ),
    Command(
        "steer heads classify",
        "tllm.ops.steer.heads:classify_images",
        summary="Classify images, with the model's circuit applied. Prints one JSON line for each.",
        example="tllm steer heads classify --model m1 --images photo.jpg --classes cat,dog",
        main="images model classes",
        run=Invocation.stream,
    ),
    Command(
        "steer diffusion",
        "tllm.ops.steer.diffusion:realign",
        summary="Sample a diffusion model at any strength of alignment, with no training.",
        example="""
        tllm steer diffusion --model base --anchor aligned --sweep 0,0.5,1 --out samples
        """,
        main="model anchor strength sweep out",
        defaults={"out": "samples"},
    ),
]
