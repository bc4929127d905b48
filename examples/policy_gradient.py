"""Trains SmolLM2 to answer with digits, by policy gradient. octavo makes the rollouts.

python examples/policy_gradient.py
"""

import time

import torch
from transformers import AutoModelForCausalLM

from octavo import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["My answer is", "The result was", "She wrote down", "It came to"]
STEPS, GROUP, TOKENS = 8, 8, 6  # a group is the rollouts of one prompt


def reward(text: str) -> float:
    """The share of the text that is digits."""
    return sum(map(str.isdigit, text)) / max(len(text.strip()), 1)


def main() -> None:
    llm = LLM(MODEL, seed=0, max_model_len=256)
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-5, fused=True)
    params = SamplingParams(n=GROUP, max_tokens=TOKENS, ignore_eos=True, logprobs=0)

    for step in range(STEPS):
        rewards = []
        for group in llm.generate(PROMPTS, params, use_tqdm=False):
            rollouts = group.outputs
            ids = torch.tensor([group.prompt_token_ids + each.token_ids for each in rollouts])
            sampled = torch.tensor([each.cumulative_logprob for each in rollouts])
            earned = torch.tensor([reward(each.text) for each in rollouts])
            advantage = (earned - earned.mean()) / (earned.std() + 1e-6)

            logits = policy(ids[:, :-1], logits_to_keep=TOKENS).logits
            logprobs = logits.log_softmax(-1).gather(-1, ids[:, -TOKENS:, None]).sum((1, 2))
            # The rollouts came from FP8 weights. Truncated importance sampling corrects for that.
            weight = (logprobs.detach() - sampled).exp().clamp(max=2)
            (-weight * advantage * logprobs).mean().backward()
            rewards.append(float(earned.mean()))
        optimizer.step()
        optimizer.zero_grad()

        began = time.perf_counter()
        llm.update_weights(policy.named_parameters())
        seconds = time.perf_counter() - began
        print(f"step {step}: reward {sum(rewards) / len(rewards):.2f}, update in {seconds:.2f} s")


if __name__ == "__main__":
    main()
