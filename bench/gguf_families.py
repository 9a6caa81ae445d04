"""Check our reading of every family's GGUF against llama.cpp, on tiny random models.

Each is saved by transformers, converted by llama.cpp's converter and rounded by llama-quantize. It
takes llama.cpp's source, built in build/bin, a C++ compiler, and the sentencepiece package.
"""

import argparse
import copy
import io
import logging
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer

import mtp
from mtp.checkpoint.gguf.file import GgufFile
from mtp.model.gguf.tokenizer import read_tokenizer

HIDDEN, VOCAB, LAYERS = 256, 512, 4
TEXT = "It's 12345 o'clock, and the model drafts tokens that a base then checks in one pass. " * 2
CORPUS = Path(__file__).parent.parent / "README.md"
MOST_ERROR, MOST_DIVERGENCE = 1e-3, 0.01  # of F32 logits, and of Q4_K_M's median KL divergence

ROPE = {"rope_type": "default", "rope_theta": 500.0}
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rope_parameters": ROPE,
    "initializer_range": 0.06,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0}
GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 1.5}
ROUTED = {"num_local_experts": 6, "num_experts_per_tok": 3}
SPARSE = {"num_experts_per_tok": 3, "moe_intermediate_size": 256, "norm_topk_prob": True}
QWEN = SPARSE | {"num_experts": 6}
SHARED = {"shared_expert_intermediate_size": 512}
HYBRID = {
    "head_dim": 64,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.25},
    "layer_types": ["linear_attention"] * (LAYERS - 1) + ["full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
}
QWEN3_5 = HYBRID | {"mtp_num_hidden_layers": 1}
QWEN3_5["rope_parameters"] = HYBRID["rope_parameters"] | {"mrope_section": [3, 3, 2]}
ERNIE = {
    "moe_num_experts": 6,
    "moe_k": 3,
    "moe_intermediate_size": 256,
    "moe_num_shared_experts": 1,
}
GLM = SPARSE | {"n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 1.5, "head_dim": 64}
GLM |= {"attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 1}
# A model type's settings, and its tokenizer's splitting rule, or None for SentencePiece.
FAMILIES = {
    "granite": (GRANITE, "refact"),
    "granitemoe": (GRANITE | ROUTED, "refact"),
    "mixtral": (ROUTED, None),
    "qwen3_moe": (QWEN | {"head_dim": 64}, "qwen2"),
    "ernie4_5_moe": (ERNIE, None),
    "glm4_moe": (GLM, "glm4"),
    "qwen3_next": (HYBRID | QWEN | SHARED, "qwen2"),
    "qwen3_5_text": (QWEN3_5, "qwen35"),
    "qwen3_5_moe_text": (QWEN3_5 | QWEN | SHARED, "qwen35"),
}
QWEN_HEAD = "mtp.", "mtp.layers.0.", "pre_fc_norm_embedding pre_fc_norm_hidden norm fc"
LAST = f"model.layers.{LAYERS}."
HEADS = dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), QWEN_HEAD)
HEADS["glm4_moe"] = LAST, LAST, "enorm hnorm shared_head.norm eh_proj"


def random_model(model_type, layers):
    settings = copy.deepcopy(COMMON | FAMILIES[model_type][0]) | {"num_hidden_layers": layers}
    if "layer_types" in settings:
        settings["layer_types"] += ["full_attention"] * (layers - LAYERS)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-4, 1)
        elif tensor.ndim == 1 or name.endswith("correction_bias"):
            tensor += 0.2 * torch.randn_like(tensor)
    return model.eval()


def save_checkpoint(model_type, folder):
    """A head's block is the last layer of a deeper model."""
    head = {}
    if model_type in HEADS:
        outer, block, names = HEADS[model_type]
        random_model(model_type, LAYERS + 1).save_pretrained(folder)
        stored = load_file(folder / "model.safetensors")
        head = {
            block + n.partition(LAST[5:])[2]: t.clone() for n, t in stored.items() if LAST[5:] in n
        }
        *gains, projection = (f"{outer}{name}.weight" for name in names.split())
        head |= {name: 0.5 + 0.2 * torch.randn(HIDDEN) for name in gains}
        head[projection] = 0.05 * torch.randn(HIDDEN, 2 * HIDDEN)
    (model := random_model(model_type, LAYERS)).save_pretrained(folder)
    stored = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(stored | head, folder / "model.safetensors", {"format": "pt"})
    save_tokenizer(FAMILIES[model_type][1], folder)
    return model


def save_tokenizer(rule, folder):
    lines = CORPUS.read_text().splitlines()
    if rule is not None:
        tokenizer = Qwen2Tokenizer().train_new_from_iterator(lines, VOCAB - 8, show_progress=False)
        tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)
        tokenizer.save_pretrained(folder)
        return
    from sentencepiece import SentencePieceTrainer

    options = {"model_type": "bpe", "vocab_size": VOCAB, "byte_fallback": True, "minloglevel": 2}
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=(written := io.BytesIO()), **options
    )
    (folder / "tokenizer.model").write_bytes(written.getvalue())


def convert(model, folder, path, part=None, **options):
    """Run the converter in this process. `part` is "no_mtp" or "mtp_only"."""
    import gguf
    from conversion import get_model_class

    own, rule = get_model_class(type(model).__name__), FAMILIES[model.config.model_type][1]
    # The converter knows a splitting rule by a real vocabulary's tokens.
    members = {"model_arch": own.model_arch, "get_vocab_base_pre": lambda *_: rule}
    converter = type("Converter", (own,), members | ({part: True} if part else {}))
    with torch.inference_mode():
        converter(folder, gguf.LlamaFileType.ALL_F32, path, **options).write()
    return path


def run(*words):
    done = subprocess.run([str(word) for word in words], capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{words[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")


def their_logits(program, path):
    run(program, path, TEXT, out := path.with_suffix(".logits"))
    words = torch.from_numpy(np.fromfile(out, np.int32))
    ids, logits = words[1:].tensor_split([int(words[0])])
    return ids.long()[None], logits.view(torch.float32).view(len(ids), -1)


def compare_base(program, path, original):
    model, tokenizer = mtp.load(path, device="cpu")
    ids, theirs = their_logits(program, path)
    ours, exact = (each(ids).logits[0] for each in (model, original))
    logs = [logits.log_softmax(-1) for logits in (theirs, ours, exact)]
    divergences = [(logs[0].exp() * (logs[0] - other)).sum(-1).median() for other in logs[1:]]
    found = {
        "same_tokens": tokenizer.encode(TEXT) == ids[0].tolist(),
        "logit_error": float((ours - theirs).abs().max()),
        "divergence": float(divergences[0]),
        "divergence_of_unrounded": float(divergences[1]),
    }
    return model, ids, found


def compare_head(model, ids, folder):
    """Set the head that is found for the file beside the checkpoint's, on the same base."""
    heads = mtp.load_head(model), mtp.load_head(model, folder)
    own, original = (head.state_dict() for head in heads)
    errors = [(own[key][:] - t[:]).norm() / t[:].norm() for key, t in original.items()]
    hidden = model.model(ids).last_hidden_state
    drafts = []
    for head in heads:
        drafter = mtp.Drafter(head)
        steps = range(ids.shape[1] - 1)
        proposed = [drafter.propose(ids[:, n + 1, None], hidden[:, n, None], 3) for n in steps]
        drafts.append(torch.cat([draft.tokens for draft in proposed]))
    same = (drafts[0] == drafts[1]).float().mean(0)
    return {"head_error": float(max(errors)), "same_drafts": [round(x, 2) for x in same.tolist()]}


def check_family(model_type, llama, program, root):
    torch.manual_seed(0)
    original = save_checkpoint(model_type, folder := root / model_type)
    files = {"F32": convert(original, folder, root / f"{model_type}.gguf")}
    files["Q4_K_M"] = root / f"{model_type}-Q4_K_M.gguf"
    run(llama / "build/bin/llama-quantize", files["F32"], files["Q4_K_M"], "Q4_K_M", 1)
    # llama.cpp runs merged experts only in these.
    merged = {
        "fuse_qkv": True,
        "fuse_gate_up_exps": model_type in ("qwen3_next", "qwen3_5_moe_text"),
    }
    (apart := folder / "apart").mkdir()
    if model_type in HEADS:
        convert(original, folder, apart / "mtp-model.gguf", "mtp_only", **merged)
    part = "no_mtp" if model_type in HEADS else None
    files["F32, merged, head apart"] = convert(
        original, folder, apart / "model.gguf", part, **merged
    )

    is_sound = True
    for kind, path in files.items():
        model, ids, found = compare_base(program, path, original)
        if model_type in HEADS:
            found |= compare_head(model, ids, folder)
        handle = mtp.enable(model, head=None)
        model.generate(ids[:, :4], max_new_tokens=2)
        found["target"] = handle.stats.target
        if kind == "Q4_K_M":
            is_near = found["divergence"] < MOST_DIVERGENCE and found.get("head_error", 0) < 0.1
        else:
            is_near = found["logit_error"] < MOST_ERROR and found.get("head_error", 0) < 1e-6
            is_near &= min(found.get("same_drafts", [1])) == 1
        is_right = is_near and found["same_tokens"] and found["target"] == "fused"
        shown = (f"{k} {v:.2g}" if isinstance(v, float) else f"{k} {v}" for k, v in found.items())
        print(
            f"{'ok' if is_right else 'WRONG'} {model_type}, {kind}: {', '.join(shown)}", flush=True
        )
        is_sound &= is_right
    return is_sound


def check_vocabulary(path):
    """llama.cpp keeps some real vocabularies, with texts and the ids that it gives them."""
    tokenizer = read_tokenizer(GgufFile([path]), path.name)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().splitlines()
    same = [
        tokenizer.encode(text, add_special_tokens=False) == [int(id) for id in line.split()]
        for text, line in zip(texts, lines, strict=False)
        # Qwen's own tokenizer joins accents to their letters, as ours does. llama.cpp's doesn't.
        if unicodedata.is_normalized("NFC", text)
    ]
    print(f"{'ok' if all(same) else 'WRONG'} {path.name}: {sum(same)} of {len(same)} texts")
    return all(same)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, metavar="LLAMA_CPP", help="llama.cpp's folder")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    arguments = parser.parse_args()
    llama = arguments.llama.resolve()
    for needed in ("conversion", "build/bin/llama-quantize"):
        if not (llama / needed).exists():
            parser.error(f"{llama} has no {needed}; give a recent llama.cpp, built in build/")
    sys.path[:0] = [str(llama), str(llama / "gguf-py")]  # Its converter needs its own gguf.
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        program, built = Path(name, "gguf_logits"), llama / "build/bin"
        headers = f"-I{llama}/include", f"-I{llama}/ggml/include"
        linking = f"-L{built}", f"-Wl,-rpath,{built}", "-lllama"
        run("c++", Path(__file__).with_name("gguf_logits.cpp"), *headers, *linking, "-o", program)
        results = [check_family(each, llama, program, Path(name)) for each in arguments.families]
    for rule in ("qwen35", "refact"):
        results.append(check_vocabulary(llama / f"models/ggml-vocab-{rule}.gguf"))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
