import os
import pty

import forking
from support import stock_answer, tllm


def said(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def test_each_model_continues_its_own_conversation_until_a_reset(tiny):
    one, two = tiny("llama", chat=True), tiny("llama", chat=True, seed=1)
    flags = ["--model", one, "--against", two, "--max-new-tokens", 4]
    first, second, third = tllm("chat", *flags, stdin="Hi\n\nRome?\n/reset\nHi\n/exit\nNo\n").rows
    for key, folder in (("text", one), ("against", two)):
        assert first[key] == stock_answer(folder, said("Hi"), 4)
        assert second[key] == stock_answer(folder, said("Hi", first[key], "Rome?"), 4)
    assert third == first


def test_a_long_conversation_loses_its_oldest_turns_and_a_long_message_is_refused(tiny):
    flags = ["chat", "--model", tiny("llama", chat=True), "--max-new-tokens", 2]
    ran = tllm(*flags, stdin="Paris is located in Rome\n" * 9)
    assert (ran.status, len(ran.rows)) == (0, 9)
    assert "oldest turn was dropped" in ran.stderr
    assert tllm(*flags, "--prompt", "Rome " * 200).status == 2


def test_a_model_with_no_template_is_sent_to_generate(tiny):
    ran = tllm("chat", "--model", tiny(), "--prompt", "Hi")
    assert (ran.status, "tllm generate" in ran.stderr) == (2, True)


def test_a_terminal_gets_both_replies_side_by_side_as_they_grow(tiny):
    folder, (reader, writer) = tiny("llama", chat=True), pty.openpty()
    flags = ["--model", folder, "--against", folder, "--prompt", "Hi", "--max-new-tokens", 3]
    process = forking.start(["chat", *flags], writer, 2, TERM="xterm")
    process.join()
    assert process.exitcode == 0
    shown = os.read(reader, 100_000).decode()
    os.close(reader), os.close(writer)
    assert sum(line.count(folder.name) == 2 for line in shown.splitlines()) >= 3
