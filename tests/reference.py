"""The head's arithmetic in fp64, from a checkpoint's own tensors. Shares no code with `mtp`."""

import torch

from tests.tiny import HEADS, HIDDEN, KV_HEADS

EPS, THETA, SIZE = 1e-5, 500.0, HIDDEN // HEADS


def norm(x, gain):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * gain


def rotation(position, interleaved):
    matrix = torch.zeros(SIZE, SIZE, dtype=torch.float64)
    for pair in range(SIZE // 2):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + SIZE // 2)
        angle = torch.tensor(position * THETA ** (-2 * pair / SIZE), dtype=torch.float64)
        matrix[a, a] = matrix[b, b] = angle.cos()
        matrix[a, b], matrix[b, a] = -angle.sin(), angle.sin()
    return matrix


def layer_output(tensors, tokens, hidden, layer=0, legacy=False):
    """Map one text's [seq] tokens and [seq, H] states to [seq, H]."""

    def weight(name):
        return tensors[f"model.mtp_{name.format(layer)}.weight"].double()

    embeds = tensors["model.embed_tokens.weight"].double()[tokens]
    if legacy:
        embeds[0] = 0
    halves = norm(embeds, weight("emb_norm.{}")), norm(hidden.double(), weight("hidden_norm.{}"))
    x = torch.cat(halves, -1) @ weight("linear_proj.{}").T
    normed = norm(x, weight("block.{}.input_layernorm"))
    q, k, v = (
        (normed @ weight(f"block.{{}}.self_attn.{part}_proj").T).view(len(x), -1, SIZE)
        for part in "qkv"
    )
    turns = torch.stack([rotation(position, not legacy) for position in range(len(x))])
    q, k = (torch.einsum("pij,phj->phi", turns, t) for t in (q, k))
    future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
    seen = []
    for head in range(HEADS):
        shared = head // (HEADS // KV_HEADS)
        scores = (q[:, head] @ k[:, shared].T / SIZE**0.5).masked_fill(future, -torch.inf)
        seen.append(scores.softmax(-1) @ v[:, shared])
    x = x + torch.cat(seen, -1) @ weight("block.{}.self_attn.o_proj").T
    normed = norm(x, weight("block.{}.post_attention_layernorm"))
    gate, up = (normed @ weight(f"block.{{}}.mlp.{part}_proj").T for part in ("gate", "up"))
    x = x + (gate * gate.sigmoid() * up) @ weight("block.{}.mlp.down_proj").T
    return x if legacy else norm(x, tensors["model.norm.weight"].double())


def drafts(tensors, tokens, hidden, k, layers=1, legacy=False, allowed=None):
    """Return `k` draft tokens and their probabilities, computing everything afresh each time."""
    output = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]).double()
    chosen, confidence = [], []
    for depth in range(k):
        states = layer_output(tensors, tokens, hidden, min(depth, layers - 1), legacy)
        logits = output @ states[-1]
        if allowed is not None:
            logits[~torch.isin(torch.arange(len(logits)), allowed)] = -torch.inf
        chosen.append(int(logits.argmax()))
        confidence.append(float(logits.softmax(-1).max()))
        tokens = torch.cat([tokens, logits.argmax()[None]])
        if depth + 1 < layers:
            tokens, hidden = tokens[1:], states
        else:
            hidden = torch.cat([hidden.double(), states[-1:]])
    return chosen, confidence
