"""Servers on loopback: a plain one whose answers and faults a test chooses, and imitations of
OpenAI, vLLM, llama.cpp and Ollama, with the defaults and errors that their sources have."""

import json
import math
import random
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/api/version" and getattr(self.server.like, "native", False):
            return self.reply(200, {"version": "0.24.0"})
        if self.path != "/v1/models":
            return self.reply(404, "not found")
        return self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(server.delay)
        with server.lock:
            server.open -= 1
        prompt = body.get("prompt") or body["messages"][0]["content"]
        if fault := server.fault(prompt):
            return self.reply(*fault)
        if server.like:
            return self.reply(*server.like.respond(self.path, body))
        if body.get("n", 1) > 1 and server.n == "refuse":
            return self.reply(400, {"error": "n must be 1"})
        text = server.answer(prompt, body["seed"])
        choice = {"text": text, "message": {"content": text}, "finish_reason": "stop"}
        count = 1 if server.n == "ignore" else body.get("n", 1)
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": 5 * count}
        content = {"choices": [choice] * count, "usage": usage}
        llama_cpp = {"usage": {"completion_tokens": 5}, "timings": {"predicted_n": 5}}
        self.reply(200, content | llama_cpp if server.n == "undercount" else content)

    def reply(self, status, content, headers=()):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # a client that finds the queue full waits a second


@contextmanager
def mock_server(
    answer=None, n="honour", fault=lambda _: None, delay=0, models=("tiny",), like=None
):
    with Server(("127.0.0.1", 0), Handler) as server:
        vars(server).update(n=n, fault=fault, delay=delay, models=models, bodies=[], open=0)
        server.answer, server.most_open, server.lock = answer, 0, threading.Lock()
        server.like, server.handle_error = like, lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:  # left running, its thread would spin on the closed socket and slow every test
            server.shutdown()


def refusal(message, status=400):
    return status, {"error": {"message": message, "type": "invalid_request_error"}}


class Imitation:
    """Decodes `model`, which maps a list of words to the next word's logits. "" ends a reply.

    Keywords replace the attributes. `settings` are sampling defaults, and `forced` ones win.
    """

    penalty_name = "repetition_penalty"
    context, start, wraps, shortens, edit = 4096, (), False, False, None

    def __init__(self, model, settings=(), forced=(), **attributes):
        self.model, self.settings, self.forced = model, dict(settings), dict(forced)
        vars(self).update(attributes)

    def read(self, body, wrap):
        words = (body.get("prompt") or body["messages"][0]["content"]).split()
        return [*self.start, *(["<user>", *words, "<assistant>"] if wrap else words)]

    def decode(self, words, fields, limit, index=0):
        """Each new word with every word's log-probability, and why it ended."""
        fields = {"temperature": 1, "seed": 0} | self.settings | fields | self.forced
        chance, steps, words = random.Random(fields["seed"] + index), [], list(words)
        penalty = fields.get(self.penalty_name, 1)
        while len(steps) < limit and len(words) < self.context:
            raw = self.model(words)
            total = math.log(sum(map(math.exp, raw.values())))
            logits = {w: v / penalty if w in words else v for w, v in raw.items()}
            best = sorted(logits, key=logits.get, reverse=True)[: fields.get("top_k") or None]
            if heat := fields["temperature"]:
                best = chance.choices(best, [math.exp(logits[w] / heat) for w in best])
            if not best[0]:
                return steps, "stop"
            words.append(best[0])
            steps.append((best[0], {w: v - total for w, v in raw.items()}))
        return steps, "length"

    def logprobs(self, steps):
        return {
            "token_logprobs": [logs[word] for word, logs in steps],
            "top_logprobs": [dict([max(logs.items(), key=lambda x: x[1])]) for _, logs in steps],
        }

    def respond(self, path, body):
        words = self.read(body, self.wraps or "messages" in body)
        words = words[1 - self.context // 2 :] if self.shortens else words
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        if error := self.objection(body, len(words), limit):
            return error
        found = [self.decode(words, body, limit, index) for index in range(body.get("n", 1))]
        choices = [
            {
                "text": (text := "".join(f" {word}" for word, _ in steps)),
                "message": {"content": text},
                "finish_reason": reason,
                "logprobs": self.logprobs(steps) if body.get("logprobs") else None,
            }
            for steps, reason in found
        ]
        counts = [len(steps) + (reason == "stop") for steps, reason in found]
        usage = {"prompt_tokens": len(words), "completion_tokens": sum(counts)}
        content = self.signed({"choices": choices, "usage": usage}, counts)
        if self.edit:
            self.edit(content)
        return 200, content

    def objection(self, body, prompt, limit):
        return None

    def signed(self, content, counts):
        return content


class Vllm(Imitation):
    def objection(self, body, prompt, limit):
        return prompt + limit > self.context and refusal(
            f"'max_tokens' or 'max_completion_tokens' is too large: {limit}. This model's maximum "
            f"context length is {self.context} tokens and your request has {prompt} input tokens."
        )


class OpenAI(Imitation):
    reasons = False
    known = "model prompt messages n seed temperature top_p max_tokens max_completion_tokens"

    def objection(self, body, prompt, limit):
        known = {*self.known.split(), "presence_penalty", "frequency_penalty", "logprobs"}
        if unknown := sorted(body.keys() - known):
            return refusal(f"Unknown parameter: '{unknown[0]}'.")
        if not self.reasons:
            return None
        if "prompt" in body:
            return refusal("This is a chat model and not supported in the v1/completions", 404)
        if "max_tokens" in body:
            return refusal(
                "Unsupported parameter: 'max_tokens' is not supported with this model. "
                "Use 'max_completion_tokens' instead."
            )
        if body.get("temperature", 1) != 1:
            return refusal("Unsupported value: 'temperature' does not support it with this model.")
        for name in body.keys() & {"top_p", "presence_penalty", "frequency_penalty"}:
            return refusal(f"Unsupported parameter: '{name}' is not supported with this model.")
        return limit < 3 and refusal(
            "Could not finish the message because max_tokens or model output limit was reached."
        )


class LlamaCpp(Imitation):
    penalty_name = "repeat_penalty"

    def objection(self, body, prompt, limit):
        if body.get("n", 1) > 4:
            return refusal("n_cmpl cannot be greater than the number of slots, please increase -np")
        return prompt >= self.context and refusal("request exceeds the available context size")

    def logprobs(self, steps):
        return {
            "content": [
                {"logprob": logs[word], "top_logprobs": [{"logprob": max(logs.values())}]}
                for word, logs in steps
            ]
        }

    def signed(self, content, counts):
        content["usage"]["completion_tokens"] = counts[0]
        return content | {"timings": {"predicted_n": counts[0]}}


class Ollama(Imitation):
    """With `native` off, it is behind a proxy that passes only /v1."""

    penalty_name, native, wraps, shortens = "repeat_penalty", True, True, True
    passed = ("prompt", "messages", "max_tokens", "temperature", "top_p", "seed")

    def respond(self, path, body):
        if path.startswith("/v1"):
            return super().respond(path, {k: v for k, v in body.items() if k in self.passed})
        if body.get("stream", True):
            return 200, "{}\n{}\n"
        words, options = self.read(body, not body.get("raw")), body["options"]
        if len(words) > self.context and not body.get("truncate", True):
            return 400, {"error": "the input length exceeds the context length"}
        words = words[-self.context :]
        steps, reason = self.decode(words, options, options["num_predict"])
        text = "".join(f" {word}" for word, _ in steps)
        said = {"message": {"content": text}} if path == "/api/chat" else {"response": text}
        counts = {"prompt_eval_count": len(words), "eval_count": len(steps)}
        return 200, said | counts | {"done": True, "done_reason": reason}

    def signed(self, content, counts):
        return content | {"system_fingerprint": "fp_ollama"}
