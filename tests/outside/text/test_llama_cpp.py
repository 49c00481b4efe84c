"""ServerModel against llama.cpp's server, which runs a tiny model that Transformers scores."""

import contextlib
import socket
import subprocess
import time
import urllib.request

import gguf
import numpy as np
import pytest

from tests.text.language_models import Digits, Questions, largest_error, scorer, tiny_network
from trajkit.testing import check_model
from trajkit.text import ServerModel, rollouts, to_tokens

pytestmark = pytest.mark.text

KEY = "a-key-for-tests"
HEADS = 2
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
# Each would change the distribution, if a request left it in place.
DEFAULTS = "--temp 0.3 --top-k 2 --top-p 0.5 --min-p 0.3 --typical 0.5 --repeat-penalty 2 "
DEFAULTS += "--presence-penalty 1 --dry-multiplier 1 --xtc-probability 0.5 --dynatemp-range 0.5 "
DEFAULTS += "--top-nsigma 0.5 --mirostat 2"


@pytest.fixture(scope="module")
def network():
    return tiny_network(hidden_size=64, num_attention_heads=HEADS, initializer_range=0.1)


def write_gguf(network, pieces, path):
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *pieces])
    kinds = [gguf.TokenType.BYTE if "0x" in piece else gguf.TokenType.NORMAL for piece in pieces]
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + kinds)
    for name, tensor in network.state_dict().items():
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        values = tensor.numpy()
        if "attn_q" in name or "attn_k" in name:  # it rotates neighbours, not halves
            values = values.reshape(HEADS, 2, -1, values.shape[1]).swapaxes(1, 2)
        writer.add_tensor(name, values.reshape(tensor.shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serve(network, pieces, folder):
    write_gguf(network, pieces, folder / "tiny.gguf")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = f"llama-server --host 127.0.0.1 --port {port} --offline --model tiny.gguf "
    command += f"--api-key {KEY} --threads 1 --parallel 4 --ctx-size 1024 --no-warmup "
    command += f"--flash-attn off --cache-type-k f32 --cache-type-v f32 {DEFAULTS}"
    url, opener = (
        f"http://127.0.0.1:{port}",
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    with subprocess.Popen(command.split(), cwd=folder) as process:
        try:
            while True:
                assert process.poll() is None
                with contextlib.suppress(OSError), opener.open(f"{url}/health"):
                    break
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url(network, tmp_path_factory):
    with serve(network, [*"abcdefgh", "<0x0A>"], tmp_path_factory.mktemp("llama")) as url:
        yield url


def play(model, tasks=(["345", "6", "78"], ["9"]), **options):
    options = {"group_size": 8, "seed": 0, "max_turns": 3, "max_tokens": 6} | options
    return rollouts(Questions, model, Digits(), tasks, **options)


@pytest.mark.parametrize("temperature", [1, 0.6])
def test_logprobs_are_the_learners_whatever_the_servers_defaults(url, network, temperature):
    model = ServerModel(url, "tiny", temperature=temperature, api_key=KEY)
    check_model(model, scorer(network, temperature))
    batch = play(model)
    assert set(batch.agent_infos["finish_reason"]) == {"stop", "length"}
    assert largest_error(network, to_tokens(batch, pack=64), temperature) < 1e-3


def test_neither_concurrency_nor_logprobs_changes_the_tokens(url):
    rows = to_tokens(play(ServerModel(url, "tiny", api_key=KEY)))
    other = to_tokens(play(ServerModel(url, "tiny", api_key=KEY, logprobs=False), concurrency=1))
    np.testing.assert_array_equal(other.tokens, rows.tokens)
    assert np.isnan(other.logprobs[other.loss_mask]).all()


def test_temperature_0_is_greedy(url, network):
    batch = play(ServerModel(url, "tiny", temperature=0, api_key=KEY))
    assert largest_error(network, to_tokens(batch), 1e-6) == 0


def test_refusals_name_their_cause(url):
    with pytest.raises(RuntimeError, match=r"turn 0.*401. Check api_key"):
        play(ServerModel(url, "tiny", api_key="another"))
    with pytest.raises(ValueError, match=r"turn 1.*context size"):
        play(ServerModel(url, "tiny", api_key=KEY), [["3", "4" * 2000]])


def test_tokens_that_it_omits_are_an_error(network, tmp_path):
    with (
        serve(network, [*"abcdef", "<0xC3>", "<0xA9>", "<0x0A>"], tmp_path) as url,
        pytest.raises(ValueError, match=r"episode \d+.*turn \d.*llama.cpp omits"),
    ):
        play(ServerModel(url, "tiny", api_key=KEY))
