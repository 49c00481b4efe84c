"""Against a mock of vLLM's and SGLang's /v1/completions, written from their sources."""

import asyncio
import contextlib
import copy
import json
import logging
import pickle
import socket
import subprocess
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from trajkit.testing import check_model
from trajkit.text import ServerModel, _http, rollouts, rollouts_async

pytest.importorskip("aiohttp")

KEY = "sk-" + "0123456789abcdef"
LOGITS = np.random.default_rng(0).normal(size=(10, 10)) * 1.5  # of the token after each
MODEL_DEFAULTS = {"temperature": 0.6, "top_k": 2, "top_p": 0.9, "repetition_penalty": 1.1}


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def complete(request, kind):
    request, tokens, values, tops = MODEL_DEFAULTS | request, [], [], []
    assert (request["top_k"], request["top_p"], request["repetition_penalty"]) == (-1, 1, 1)
    rng, temperature = np.random.default_rng(request["seed"]), request["temperature"] or 1e-9
    while len(tokens) < request["max_tokens"] and 0 not in tokens:
        logits = LOGITS[(request["prompt"] + tokens)[-1]]
        tokens.append(int((logits / temperature + rng.gumbel(size=10)).argmax()))
        logprobs = log_softmax(logits if kind == "vllm" else logits / temperature)
        listed = [*np.argsort(-logprobs)[: request["logprobs"]], *tokens[-1:] * (kind != "sglang")]
        values.append(logprobs[tokens[-1]])
        is_named = kind != "vllm of like texts" or request.get("return_tokens_as_token_ids")
        tops.append({f"t{token}" if is_named else "\ufffd": logprobs[token] for token in listed})
    choice = {
        "index": 0,
        "text": "".join(f"t{token}" for token in tokens),
        "logprobs": {"token_logprobs": values, "top_logprobs": tops},
        "finish_reason": "stop" if 0 in tokens else "length",
        "matched_stop" if kind == "sglang" else "stop_reason": None,
        "token_ids": tokens if request.get("return_token_ids") else None,
    }
    usage = {"prompt_tokens": len(request["prompt"]), "completion_tokens": len(tokens)}
    return {"object": "text_completion", "choices": [choice], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append((self.path, self.headers["Authorization"], request))
        fault = server.faults.pop(0) if server.faults else None
        answer = complete(request, server.kind)
        if fault == "hang":
            server.hanging.release()
            self.rfile.read()
            server.closed.release()
        if fault == "garble":
            self.wfile.write(f"{self.headers['Authorization']}\r\n\r\n".encode())
        if fault in ("hang", "drop", "garble"):
            return
        if callable(fault):
            fault(answer, answer["choices"][0])
        if isinstance(fault, int):
            answer = {"error": f"No luck for {self.headers['Authorization']}"}
        body = json.dumps(answer).encode()
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("Content-Length", str(len(body) + (fault == "cut")))
        self.send_header("Location", "/elsewhere")
        if fault == 429:
            self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.kind, server.faults, server.seen = "vllm", [], []
        server.hanging, server.closed = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Records each back-off in place of waiting."""
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(
        _http.asyncio, "sleep", lambda seconds: (seconds and waits.append(seconds)) or sleep(0)
    )
    return waits


class Game:
    """An env and its chat."""

    def __init__(self, task=None):
        pass

    def reset(self, seed=None):
        return "3", {}

    def step(self, reply):
        return "4", 0.0, False, False, {}

    def encode(self, observation, previous):
        return [int(observation)]

    def decode(self, tokens):
        return str(tokens)


def play(model, run=rollouts, group_size=1):
    return run(Game, model, Game(), [0], group_size=group_size, seed=0, max_turns=2, max_tokens=4)


def ask(model, seed=1):
    return asyncio.run(model([3, 4], max_tokens=5, seed=seed))


def scorer(temperature):
    return lambda prompt, reply: log_softmax(LOGITS / temperature)[[prompt[-1], *reply[:-1]], reply]


RIGHT = [("vllm", 1), ("vllm with processed_logprobs", 0.7), ("sglang", 1), ("sglang", 0.95)]


@pytest.mark.parametrize(("kind", "temperature"), RIGHT)
def test_logprobs_are_those_that_were_sampled_by(server, kind, temperature):
    server.kind, model = kind, ServerModel(server.url, "m", temperature=temperature)
    for seed in range(3):  # each in a new event loop
        reply = ask(model, seed)
        np.testing.assert_allclose(reply.logprobs, scorer(temperature)([3, 4], reply.tokens))
    assert len(server.seen) == (3 if temperature == 1 else 5)


@pytest.mark.parametrize("kind", ["sglang", "vllm of like texts"])
def test_calls_that_wait_together_test_the_server_once(server, kind):
    server.kind = kind
    batch = play(ServerModel(server.url, "m", temperature=0.7), group_size=8)
    assert len(server.seen) == batch.n_steps + 2


@pytest.mark.slow
def test_it_passes_check_model(server):
    server.kind = "sglang"
    check_model(ServerModel(server.url, "m", temperature=0.7), scorer(0.7))


@pytest.mark.parametrize("temperature", [0.7, 1.01])
def test_logprobs_from_before_the_temperature_are_refused(server, temperature):
    with pytest.raises(ValueError, match=r"processed_logprobs.*logprobs=False"):
        ask(ServerModel(server.url, "m", temperature=temperature))
    reply = ask(ServerModel(server.url, "m", temperature=temperature, logprobs=False))
    assert reply.tokens and np.isnan(reply.logprobs).all()


def test_a_greedy_reply_is_certain(server):
    reply = ask(ServerModel(server.url, "m", temperature=0))
    assert reply.tokens[0] == LOGITS[4].argmax() and set(reply.logprobs) == {0}


def set_first_logprob(value):
    return lambda _, choice: choice["logprobs"]["token_logprobs"].__setitem__(0, value)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda _, choice: choice.pop("token_ids"), "gave 0 ids.*return_token_ids"),
        (lambda _, choice: choice["token_ids"].pop(), r"but gave \d ids"),
        (lambda _, choice: choice["logprobs"]["token_logprobs"].pop(), "usable logprobs"),
        (lambda _, choice: choice.update(logprobs=None), "0 usable logprobs"),
        (set_first_logprob(-9999.0), "usable logprobs"),
        (set_first_logprob(None), "usable logprobs"),
        (set_first_logprob(float("nan")), "usable logprobs"),
        (set_first_logprob(3.5), "at most 0"),
        (lambda _, choice: choice.update(finish_reason="abort"), "gave up.*abort"),
        (lambda answer, _: answer["usage"].update(prompt_tokens=1), "read 1 tokens of prompt"),
        (lambda answer, _: answer.pop("usage"), "Expected a completion with its usage"),
        (400, "refused the request, with status 400.*No luck"),
    ],
)
def test_a_reply_unfit_to_train_on_names_the_episode_and_turn(server, fault, cause):
    server.faults = [None, fault]
    with pytest.raises((ValueError, RuntimeError), match=f"episode 0.*turn 1.*{cause}"):
        play(ServerModel(server.url, "m"))
    assert len(server.seen) == 2


def test_passing_failures_are_tried_again_ever_later(server, waits):
    expected = ask(model := ServerModel(server.url, "m"), 0)
    server.faults = [503, 429, "drop", "cut", 500]
    assert ask(model, 0) == expected
    assert waits == [0.5, 7, 2, 4, 8] and server.seen == server.seen[:1] * 7


def test_a_server_that_is_down_names_the_episode_and_turn():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        model = ServerModel(f"http://127.0.0.1:{unheard.getsockname()[1]}", "m")
        with pytest.raises(RuntimeError, match=r"episode 0.*turn 0.*Check that the server is up"):
            play(model)


def test_cancelling_closes_every_request(server):
    server.faults = ["hang"] * 3

    async def cancel():
        task = asyncio.create_task(play(ServerModel(server.url, "m"), rollouts_async, 3))
        for _ in range(3):
            await asyncio.to_thread(server.hanging.acquire)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        assert len(asyncio.all_tasks()) == 1
        return [await asyncio.to_thread(server.closed.acquire, timeout=30) for _ in range(3)]

    assert all(asyncio.run(cancel())) and len(server.seen) == 3


def all_that_shows(error):
    shown = traceback.TracebackException.from_exception(error, capture_locals=True)
    return "".join(shown.format())


@pytest.mark.parametrize("fault", [200, 307, 400, 401, 500, "drop", "garble"])
def test_the_key_is_in_no_error_or_log(server, fault, caplog):
    caplog.set_level(logging.DEBUG)
    server.faults = [fault] * 6
    with pytest.raises((ValueError, RuntimeError)) as caught:
        play(ServerModel(server.url, "m", api_key=KEY + "\n"))
    assert {seen[:2] for seen in server.seen} == {("/v1/completions", f"Bearer {KEY}")}
    assert KEY not in all_that_shows(caught.value) + caplog.text


def test_the_key_is_not_in_the_traceback_of_a_cancelled_call(server):
    server.faults = ["hang"]

    async def cancel():
        this = asyncio.current_task()
        waiter = asyncio.create_task(asyncio.to_thread(server.hanging.acquire))
        waiter.add_done_callback(lambda _: this.cancel())
        with pytest.raises(asyncio.CancelledError) as caught:
            await ServerModel(server.url, "m", api_key=KEY)([3], max_tokens=1, seed=0)
        return caught.value

    assert KEY not in all_that_shows(asyncio.run(cancel()))


def test_the_key_is_in_no_pickle_or_repr(server):
    model = ServerModel(server.url, "m", api_key=KEY)
    assert KEY.encode() not in pickle.dumps((model, play(model)))
    assert KEY not in f"{model} {model!r} {vars(model)}"
    for other in (pickle.loads(pickle.dumps(model)), copy.copy(model)):
        assert ask(other) == ask(model)
        server.faults = [401]
        with pytest.raises(PermissionError, match="Give api_key"):
            ask(other)


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/", "/v1/completions"])
def test_a_url_may_have_its_path(server, ending):
    ask(ServerModel(server.url + ending, "m"))
    assert server.seen[0][:2] == ("/v1/completions", None)


def test_bad_arguments_are_refused_without_being_quoted(server):
    for make in [
        lambda: ServerModel(server.url.removeprefix("http://"), "m"),
        lambda: ServerModel(server.url.replace("//", f"//me:{KEY}@"), "m"),
        lambda: ServerModel(f"{server.url}?key={KEY}", "m"),
        lambda: ServerModel(server.url, "m", api_key=f"{KEY}\n{KEY}"),
        lambda: ServerModel(server.url, "m", api_key=KEY.encode()),
        lambda: ServerModel(server.url, "m", api_key=KEY, temperature=-1),
    ]:
        with pytest.raises(ValueError, match="must be") as caught:
            make()
        assert KEY not in all_that_shows(caught.value)


@pytest.mark.slow
def test_importing_loads_no_client_and_no_framework():
    script = (
        "import sys, trajkit.text; assert not {'aiohttp', 'torch', 'transformers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
