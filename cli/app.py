"""The `tllm` command and its subcommands."""

import signal
from typing import Annotated

import typer

from tllm.cli import (
    agent,
    attributes,
    experts,
    fingerprint,
    heads,
    market,
    modalities,
    mpc_infer,
    preferences,
    watermark,
)
from tllm.cli.align import distill, dpo, sft
from tllm.cli.audit import audit, diff
from tllm.cli.chat import chat
from tllm.cli.command import register
from tllm.cli.diffusion import diffusion
from tllm.cli.dp_tune import account, dp_tune, plan
from tllm.cli.edit import edit
from tllm.cli.evaluate import evaluate
from tllm.cli.generate import generate
from tllm.cli.inspect import inspect
from tllm.cli.masked import masked
from tllm.cli.noise import noise
from tllm.cli.reason import reason
from tllm.cli.steer import bake, export, fit
from tllm.cli.unlearn import unlearn

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _group(parent: typer.Typer, name: str, summary: str = "", example: str = "") -> typer.Typer:
    """With no `summary`, the group is a command itself, and its subcommands are optional."""
    if summary:
        text = f"{summary}\n\n\b\nExample:\n  tllm {name} {example}"
        group = typer.Typer(no_args_is_help=True, help=text, short_help=summary)
    else:
        group = typer.Typer(no_args_is_help=True, subcommand_metavar="[COMMAND]")
    parent.add_typer(group, name=name)
    return group


_align = _group(app, "align", "Fit a model to examples or preferences.", "sft --data rows.jsonl")
_agent, _experts = _group(_align, "agent"), _group(_align, "experts")
_modalities, _attributes = _group(_align, "modalities"), _group(_align, "attributes")
_preferences, _market = _group(_align, "preferences"), _group(app, "simulate-market")
_steer = _group(
    app, "steer", "Change a model's behaviour with no training.", "fit --pairs pairs.jsonl"
)
_heads = _group(_steer, "heads")
_private, _mpc = _group(app, "dp-tune"), _group(app, "mpc-infer")
_watermark = _group(
    app,
    "watermark",
    "Mark a code model as yours, and test for it.",
    "embed --corpus src/ --key owner.key",
)
_fingerprint = _group(
    app,
    "fingerprint",
    "Recognise a model, or compare models.",
    "verify --key m1.key --model suspect",
)

register(app, "edit", edit)
register(app, "unlearn", unlearn)
register(_align, "align sft", sft)
register(_align, "align dpo", dpo)
register(_align, "align distill", distill)
register(_experts, "align experts", experts.experts, default=True)
register(_experts, "align experts export", experts.export, data=False)
register(_experts, "align experts sweep", experts.sweep)
register(_align, "align noise", noise)
register(_align, "align masked", masked)
register(_agent, "align agent", agent.agent, default=True)
register(_agent, "align agent play", agent.play)
register(_agent, "align agent tree", agent.tree)
register(_modalities, "align modalities", modalities.modalities, default=True)
register(_modalities, "align modalities embed", modalities.embed)
register(_modalities, "align modalities retrieve", modalities.retrieve)
register(_attributes, "align attributes", attributes.attributes, default=True)
register(_attributes, "align attributes predict", attributes.predict)
register(_preferences, "align preferences", preferences.preferences, default=True)
register(_preferences, "align preferences predict", preferences.predict, data=False)
register(_preferences, "align preferences menu", preferences.menu, data=False)
register(_preferences, "align preferences types", preferences.types, data=False)
register(_steer, "steer fit", fit)
register(_steer, "steer bake", bake)
register(_steer, "steer export", export, data=False)
register(_steer, "steer reason", reason)
register(_heads, "steer heads", heads.heads, default=True)
register(_heads, "steer heads classify", heads.classify)
register(_steer, "steer diffusion", diffusion)
register(_private, "dp-tune", dp_tune, default=True)
register(_private, "dp-tune plan", plan)
register(_private, "dp-tune account", account, data=False)
register(_mpc, "mpc-infer", mpc_infer.mpc_infer, default=True)
register(_mpc, "mpc-infer calibrate", mpc_infer.calibrate)
register(_mpc, "mpc-infer certificates", mpc_infer.certificates, data=False)
register(_mpc, "mpc-infer dealer", mpc_infer.dealer, data=False)
register(_mpc, "mpc-infer serve", mpc_infer.serve, data=False)
register(_mpc, "mpc-infer query", mpc_infer.query)
register(_watermark, "watermark embed", watermark.embed)
register(_watermark, "watermark verify", watermark.verify)
register(_fingerprint, "fingerprint create", fingerprint.create)
register(_fingerprint, "fingerprint verify", fingerprint.verify)
register(_fingerprint, "fingerprint similarity", fingerprint.similarity)
register(_fingerprint, "fingerprint transfer", fingerprint.transfer)
register(_market, "simulate-market", market.simulate_market, default=True)
register(_market, "simulate-market enter", market.enter)
register(app, "generate", generate)
register(app, "chat", chat)
register(app, "eval", evaluate)
register(app, "inspect", inspect, data=False)
register(app, "diff", diff)
register(app, "audit", audit)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tllm {version('tllm')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Change, protect and check language models. A checkpoint goes in and one comes out.

    \b
    Example:
      tllm edit --facts facts.jsonl --out m1 | tllm audit --model -
    """


def main() -> None:
    # A scheduler's SIGTERM and a closed terminal get the same tidy exit as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    app(prog_name="tllm")
