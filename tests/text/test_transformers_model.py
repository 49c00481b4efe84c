import asyncio
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.text.language_models import (  # noqa: E402
    END,
    Digits,
    Questions,
    ask_together,
    largest_error,
    scorer,
    tiny_network,
)
from trajkit.testing import check_model  # noqa: E402
from trajkit.text import TransformersModel, rollouts, to_tokens  # noqa: E402

CALLS = [([3 + (seed + i) % 9 for i in range(1 + seed)], 3 + seed % 4, seed) for seed in range(8)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def count_rows(network):
    sizes = []
    network.lm_head.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    return sizes


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        slow("gpt2", {}),  # learned positions
        slow("mistral", {"sliding_window": 3, "num_key_value_heads": 1}),
        slow("bloom", {}),  # takes no positions
        slow("mamba", {}),  # has no keys and values
        slow("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1}),
    ],
)
def test_a_reply_is_the_same_in_any_batch(kind, options):
    network = tiny_network(kind, **options)
    model, score = TransformersModel(network, temperature=1.5), scorer(network, 1.5)
    for call, reply in zip(CALLS, ask_together(model, CALLS)):
        assert reply.tokens == ask_together(model, [call])[0].tokens
        np.testing.assert_allclose(reply.logprobs, score(call[0], reply.tokens), atol=1e-4)
        assert END not in reply.tokens[:-1]
        assert reply.finish_reason == ("stop" if reply.tokens[-1] == END else "length")
        assert reply.finish_reason == "stop" or len(reply.tokens) == call[1]


def test_waiting_calls_share_forward_passes_until_each_ends():
    sizes = count_rows(network := tiny_network())
    lengths = [len(reply.tokens) for reply in ask_together(TransformersModel(network), CALLS)]
    assert sizes == [sum(length > step for length in lengths) for step in range(max(lengths))]


@pytest.mark.parametrize("pack", [None, 50])
def test_a_learner_recomputes_the_logprobs(pack):
    model = TransformersModel(network := tiny_network(), temperature=0.7)
    tasks = [["345", "6", "78"], ["9"]]
    batch = rollouts(
        Questions, model, Digits(), tasks, group_size=4, seed=0, max_turns=3, max_tokens=6
    )
    assert set(batch.agent_infos["finish_reason"]) == {"stop", "length"}
    assert largest_error(network, to_tokens(batch, pack=pack), 0.7) < 1e-4


def test_the_generation_config_gives_only_the_end_tokens():
    network = tiny_network()
    network.generation_config.update(
        do_sample=True, temperature=0.1, top_k=2, repetition_penalty=3.0, eos_token_id=[END, 7]
    )
    model = TransformersModel(network, temperature=0.8)
    check_model(model, scorer(network, 0.8), max_tokens=4)
    replies = ask_together(model, [([3], 30, seed) for seed in range(16)])
    assert {r.tokens[-1] for r in replies if r.finish_reason == "stop"} == {END, 7}


def test_a_model_in_training_is_sampled_without_dropout_and_left_as_it_was():
    network = tiny_network(attention_dropout=0.5)
    expected = ask_together(TransformersModel(network), CALLS)
    network.train().gradient_checkpointing_enable()
    network.lm_head.eval()

    def state():
        modes = [module.training for module in network.modules()]
        configs = network.config.to_dict(), network.generation_config.to_dict()
        return modes, configs, torch.get_rng_state().tolist()

    before = state()
    assert ask_together(TransformersModel(network), CALLS) == expected
    assert state() == before


def test_temperature_0_takes_the_likeliest_token_of_the_weights_of_now():
    model = TransformersModel(network := tiny_network(), temperature=0)
    for _ in range(2):
        (reply,) = ask_together(model, [([3, 4], 1, 0)])
        assert reply.tokens == [network(torch.tensor([[3, 4]])).logits[0, -1].argmax()]
        assert reply.logprobs == [0]
        network.lm_head.weight.data.neg_()


def test_a_bad_call_fails_alone_and_a_reply_ends_with_the_context():
    model = TransformersModel(tiny_network(max_position_embeddings=8, eos_token_id=None))
    prompts = [[3] * 6, [3], [3] * 8, [12], []]
    late, early, *errors = ask_together(model, [(prompt, 5, 0) for prompt in prompts])
    assert (len(late.tokens), late.finish_reason, len(early.tokens)) == (2, "length", 5)
    for error, cause in zip(errors, ["fills the model's context", "only 12 tokens", "is empty"]):
        assert isinstance(error, ValueError) and cause in str(error)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_diverged_model_names_the_episode_and_turn(temperature):
    model = TransformersModel(network := tiny_network(), temperature=temperature)
    network.lm_head.weight.data[5] = torch.nan
    with pytest.raises(ValueError, match=r"episode 0.*turn 0.*logits hold NaN"):
        rollouts(
            Questions, model, Digits(), [["3"]], group_size=1, seed=0, max_turns=1, max_tokens=2
        )


def test_a_failed_batch_fails_its_calls_and_no_later_one():
    model = TransformersModel(network := tiny_network().train())
    hook = network.lm_head.register_forward_hook(lambda *_: 1 / 0)
    assert {type(each) for each in ask_together(model, CALLS)} == {ZeroDivisionError}
    hook.remove()
    assert network.training and ask_together(model, CALLS[:1])[0].tokens


def test_cancelled_calls_stop_and_leave_no_task():
    sizes = count_rows(network := tiny_network(eos_token_id=None))
    model = TransformersModel(network)

    async def cancel():
        tasks = [asyncio.create_task(model([3], max_tokens=n, seed=0)) for n in (500, 500, 5)]
        while not sizes:
            await asyncio.sleep(0)
        tasks[0].cancel()
        assert len((await tasks[2]).tokens) == 5
        tasks[1].cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return asyncio.all_tasks()

    assert len(asyncio.run(cancel())) == 1
    assert sizes[0] == 3 and sizes[4] == 2 and len(sizes) < 10


def test_threads_copies_and_pickles_give_the_same_replies():
    model = TransformersModel(tiny_network(), temperature=2)
    expected = ask_together(model, CALLS)
    models = [model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask_together, models, [CALLS] * 4)) == [expected] * 4


def test_what_cannot_be_sampled_is_refused():
    network = tiny_network()
    for wrong in ("gpt2", network.model, torch.nn.Linear(1, 1)):
        with pytest.raises(TypeError, match="AutoModelForCausalLM"):
            TransformersModel(wrong)
    for temperature in (-1, float("nan"), float("inf"), "1", None):
        with pytest.raises(ValueError, match="temperature must be"):
            TransformersModel(network, temperature=temperature)
