"""GRPO: a language model learns to find a number from 1 to 7 in three guesses, by following hints.

python examples/grpo.py     # a tiny random model, on a CPU. Blind guessing wins 3 games in 7.
python examples/grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import re

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from trajkit.returns import group_advantages
from trajkit.text import Chat, TransformersModel, rollouts, to_tokens

NUMBERS, GUESSES = range(1, 8), 3
PROMPT = "Guess my number from 1 to 7. Answer with one digit."
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
ROWS = 32  # in a forward pass; gradients add up over a whole batch
ENTROPY_BONUS = 0.05


class GuessTheNumber:
    def __init__(self, number):
        self.number = number

    def reset(self, seed=None):
        return PROMPT, {}

    def step(self, reply):
        if not (digit := re.search(r"\d", reply)):
            return "Answer with one digit.", 0.0, False, False, {}
        guess = int(digit[0])
        if guess == self.number:
            return "Right", 1.0, True, False, {}
        return "Higher" if guess < self.number else "Lower", 0.0, False, False, {}


def tiny_model():
    words = ["<end>", "<unknown>", "Higher", "Lower", *map(str, NUMBERS)]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(words), num_hidden_layers=2, initializer_range=0.1, eos_token_id=0, **sizes
    )
    return transformers.LlamaForCausalLM(config), tokenizer


def learn(network, optimizer, batch, entropy_bonus):
    """One step on a fresh batch, in which GRPO's ratio is 1 and so needs no clipping."""
    rows = to_tokens(batch, advantages=group_advantages(batch, scale="std"))
    optimizer.zero_grad()
    for start in range(0, len(batch), ROWS):
        tokens, mask, advantages = (
            torch.tensor(rows[name][start : start + ROWS], device=network.device)
            for name in ("tokens", "loss_mask", "advantages")
        )
        sampled = mask[:, 1:]  # position i predicts token i + 1
        logits = network(tokens, use_cache=False).logits[:, :-1][sampled]
        policy = torch.distributions.Categorical(logits=logits.float())
        gain = advantages[mask].float() * policy.log_prob(tokens[mask])
        (-(gain + entropy_bonus * policy.entropy()).sum() / int(rows.loss_mask.sum())).backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a Hugging Face model's name or folder")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, help="for a reply: 8, or 1 for the tiny model")
    parser.add_argument("--learning-rate", type=float, help="1e-5, or 1e-3 for the tiny model")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    if args.model:
        network = transformers.AutoModelForCausalLM.from_pretrained(args.model).float()
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    else:
        network, tokenizer = tiny_model()
    network.to(args.device).eval()  # dropout would make the learner differ from the sampler
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    model, chat = TransformersModel(network), Chat(tokenizer)
    rate = args.learning_rate or (1e-5 if args.model else 1e-3)
    optimizer = torch.optim.Adam(network.parameters(), rate)

    wins = []
    for step in range(args.steps):
        batch = rollouts(
            *(GuessTheNumber, model, chat, NUMBERS),
            group_size=args.group_size,
            seed=args.seed * args.steps + step,
            max_turns=GUESSES,
            max_tokens=args.max_tokens or (8 if args.model else 1),
            progress=False,
        )
        learn(network, optimizer, batch, ENTROPY_BONUS * (1 - step / args.steps))
        wins.append(batch.rewards.sum() / len(batch))
        if step % 10 == 9 or step == args.steps - 1:
            print(f"step {step + 1}: {np.mean(wins[-10:]):.0%} of games won", flush=True)
    return np.mean(wins[-10:])


if __name__ == "__main__":
    main()
