"""The flags of every command that trains. Such a command has a `training` parameter."""

from dataclasses import fields
from typing import Annotated, Any

from typer import Option

from tllm.ops.core.training.settings import TrainSettings

_OPTIONS = {
    "epochs": Option(help="Passes over the data."),
    "steps": Option(help="Optimiser steps, in place of --epochs."),
    "lr": Option(help="The learning rate. Default: scaled to the model's width."),
    "batch_size": Option(help="Rows in a step, over all processes."),
    "schedule": Option(help="How the learning rate falls."),
    "warmup": Option(help="The share of steps in which the learning rate rises."),
    "weight_decay": Option(help="AdamW's decay, on matrices."),
    "max_grad_norm": Option(help="Clip gradients to this length; 0 does not clip."),
    "lora_rank": Option(help="Tune with LoRA of this rank. Default: tune all weights."),
    "lora_targets": Option(help="Layers for LoRA, such as q_proj,v_proj. Default: all linear."),
    "adapter": Option("--adapter", help="Save a PEFT adapter, not a merged model. Implies LoRA."),
    "micro_batch_tokens": Option(help="Tokens run at once; gradients accumulate over a batch."),
    "gradient_checkpointing": Option(
        "--gradient-checkpointing", help="Recompute activations, to save memory."
    ),
    "window": Option(help="Tokens in each piece of running text."),
    "chat": Option("--chat/--no-chat", help="Apply the chat template. Default: if there is one."),
    "save_seconds": Option(help="How often to save the state that --resume needs."),
}
TRAINING_FLAGS: dict[str, tuple[Any, Any]] = {
    field.name: (Annotated[field.type, _OPTIONS[field.name]], field.default)
    for field in fields(TrainSettings)
}
