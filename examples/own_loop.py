"""Greedy decoding with `mtp.Drafter` in a loop of your own."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import mtp


@torch.no_grad()
def decode(base, head, prompt, max_new_tokens, k=3):
    """Return the tokens [1, seq] and the new tokens per pass of the base."""
    drafter, cache = mtp.Drafter(head), DynamicCache()
    text, fed, drafts, passes = prompt, prompt, prompt[:, :0], 0
    limit = prompt.shape[1] + max_new_tokens
    while True:
        # The cache goes by position, as its name differs between transformers releases.
        hidden = base.model(fed, None, None, cache, use_cache=True).last_hidden_state
        chosen = base.lm_head(hidden[:, -drafts.shape[1] - 1 :]).argmax(-1)
        accepted = int((drafts == chosen[:, :-1]).cumprod(-1).sum())
        passes += 1
        for token in chosen[:, : accepted + 1].split(1, dim=1):
            text = torch.cat([text, token], dim=1)
            if text.shape[1] == limit or token == base.generation_config.eos_token_id:
                return text, (text.shape[1] - prompt.shape[1]) / passes
        if rejected := drafts.shape[1] - accepted:
            cache.crop(-rejected)
        verified = fed.shape[1] - rejected
        # Each verified position's state is paired with the token that follows it.
        drafts = drafter.propose(text[:, -verified:], hidden[:, :verified], k).tokens
        fed = torch.cat([text[:, -1:], drafts], dim=1)


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    turn = [{"role": "user", "content": "Why is the sky blue?"}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    text, tokens_per_pass = decode(base, mtp.load_head(base), inputs["input_ids"], 64)
    print(f"{tokenizer.decode(text[0])}\n{tokens_per_pass:.2f} tokens per pass")
