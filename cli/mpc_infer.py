"""`tllm mpc-infer` and its subcommands."""

from tllm.cli.shared.command import Command, Invocation, Purpose
from tllm.cli.shared.output import show_row, show_text
from tllm.ops.core.results import Result


def _serve(shell: Invocation) -> Result:
    def announce(address: str) -> None:
        if shell.as_json:
            show_row({"listening": address})
        else:
            show_text(f"Listening on {address}.")

    return shell.call(announce=announce)


COMMANDS = [
    Command(
        "mpc-infer",
        "tllm.ops.mpc_infer:infer_locally",
        summary="Complete a prompt privately: the owner never sees it, nor the client the "
        "weights. With no subcommand, the dealer, the server and the client all run "
        "here, for trying it out.",
        example="""
        tllm mpc-infer --model openai-community/gpt2 --prompt "The capital of France is"
        """,
        main="prompt prompt-file model max-new-tokens",
        purpose=Purpose.RUN,
    ),
    Command(
        "mpc-infer calibrate",
        "tllm.ops.mpc_infer:calibrate",
        summary="Measure the activation ranges that fixed-point inference needs.",
        example="""
        tllm mpc-infer calibrate --model my-model --corpus typical.txt --out ranges.json
        """,
        main="model corpus out",
    ),
    Command(
        "mpc-infer certificates",
        "tllm.ops.mpc_infer:make_certificates",
        summary="Make one role's TLS identity, on its own machine. Keep ROLE.pem secret. Send"
        " ROLE.crt to the other two, who put it beside their own identity.",
        example="tllm mpc-infer certificates --role server --out keys",
        main="role out",
        defaults={"out": "mpc-keys"},
        reads_data=False,
    ),
    Command(
        "mpc-infer dealer",
        "tllm.ops.mpc_infer:deal",
        summary="Supply servers and clients with randomness. It must collude with neither.",
        example="tllm mpc-infer dealer --listen 0.0.0.0:7461 --identity keys/dealer.pem",
        main="listen identity",
        run=_serve,
        reads_data=False,
    ),
    Command(
        "mpc-infer serve",
        "tllm.ops.mpc_infer:serve",
        summary="Serve a model to clients, without seeing their prompts.",
        example=r"""
        tllm mpc-infer serve --model my-model --listen 0.0.0.0:7462 \
          --dealer dealer.example:7461 --identity keys/server.pem
        """,
        main="model listen dealer identity",
        run=_serve,
        reads_data=False,
    ),
    Command(
        "mpc-infer query",
        "tllm.ops.mpc_infer:query",
        summary="Ask a server, which never sees the prompt or the answer. It needs no model files.",
        example=r"""
        tllm mpc-infer query --prompt "Is this mole a worry?" --server model.example:7462 \
          --dealer dealer.example:7461 --identity keys/client.pem
        """,
        main="prompt prompt-file server dealer identity",
    ),
]
