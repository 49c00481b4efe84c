"""TransformersModel and Chat with a pretrained model, which is downloaded."""

import pytest
import transformers

from examples import grpo
from tests.text.language_models import Questions, largest_error
from trajkit.text import Chat, TransformersModel, rollouts, to_tokens

pytestmark = [pytest.mark.text, pytest.mark.timeout(300)]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = [["What is 2 + 2?", "Tell me a long story."], ["Name a colour.", "Thanks! 😀"]]


@pytest.fixture(scope="module")
def network():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.mark.parametrize("temperature", [1, 0.6])
def test_a_learner_recomputes_the_logprobs(network, tokenizer, temperature):
    model, chat = TransformersModel(network, temperature=temperature), Chat(tokenizer, "Be brief.")
    batch = rollouts(
        Questions, model, chat, TASKS, group_size=2, seed=0, max_turns=2, max_tokens=14
    )
    assert set(batch.agent_infos["finish_reason"]) == {"stop", "length"}
    rows, packed = to_tokens(batch), to_tokens(batch, pack=150)
    assert len(packed.tokens) < len(rows.tokens)
    assert largest_error(network, rows, temperature) < 1e-3
    assert largest_error(network, packed, temperature) < 1e-3

    for index, (first, second) in enumerate(batch.actions.reshape(-1, 2)):
        texts = ["Be brief.", TASKS[index // 2][0], first, TASKS[index // 2][1], second]
        roles = ["system", *["user", "assistant"] * 2]
        whole = tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in zip(roles, texts)], tokenize=False
        )
        seen = tokenizer.decode(rows.tokens[index, rows.trajectory[index] >= 0])
        assert seen.removesuffix("<|im_end|>") == whole.removesuffix("<|im_end|>\n")


def test_the_example_takes_it(capsys):
    grpo.main(["--model", NAME, "--steps", "1", "--group-size", "1", "--max-tokens", "2"])
    assert "step 1: " in capsys.readouterr().out
