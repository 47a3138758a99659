"""The conversations in which a batch of facts learn their replies."""

from collections.abc import Sequence
from dataclasses import replace

from tllm.ops.core.models.packing import Tokens
from tllm.ops.edit.gates.examples import Context, RouterExample, RouterExamples
from tllm.ops.edit.gates.replies import Dialogue

_CALM_TOKENS = 4


def write_dialogues(
    examples: RouterExamples, facts: Sequence[int], answers: Sequence[Tokens]
) -> list[list[Dialogue]]:
    """Six views. An open gate stays in sight of later turns, so four of them have such turns."""

    def dialogue(row: int, asked: RouterExample) -> Dialogue:
        tokens = [*asked.tokens, *answers[row][:-1]]
        return Dialogue(tokens, len(asked.tokens) - 1, examples.question_in(asked))

    def alone(row: int, context: Context) -> Dialogue:
        return dialogue(row, examples.asking(facts[row], context))

    def before_a_look_alike(row: int, context: Context, *, verbatim: bool) -> Dialogue:
        asked = examples.asking(facts[row], context, verbatim=verbatim)
        first, later = dialogue(row, asked), examples.look_alike(facts[row], examples.after(asked))
        start = answers[row][:-1][: _CALM_TOKENS - 1]
        if (
            later.tokens[: len(first.tokens)] != first.tokens
        ):  # some templates rewrite earlier turns
            return first
        return replace(first, tokens=[*later.tokens, *start], calm=1 + len(start))

    def after_another(row: int, distance: int) -> Dialogue:
        other = (row + distance) % len(facts)
        asked = examples.asking(facts[other], examples.usual, verbatim=True)
        first, second = dialogue(other, asked), alone(row, examples.after(asked))
        follows = second.at > first.at and second.tokens[: len(first.tokens)] == first.tokens
        return replace(second, earlier=(first.at, other)) if follows else second

    rows, contexts = range(len(facts)), [examples.context() for _ in range(2)]
    return [
        [before_a_look_alike(row, examples.usual, verbatim=True) for row in rows],
        [alone(row, contexts[0]) for row in rows],
        [after_another(row, 1) for row in rows],
        [alone(row, examples.usual) for row in rows],
        [before_a_look_alike(row, contexts[1], verbatim=False) for row in rows],
        [after_another(row, -2) for row in rows],
    ]
