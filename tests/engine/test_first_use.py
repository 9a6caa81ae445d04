"""A GPU's first use, on a CPU: what is checked, and what a failure leads to."""

import warnings
from contextlib import contextmanager

import pytest
import torch

import mtp
from mtp.block.graphs import CaptureError, capture_cuda_graph
from mtp.block.runner import EagerRunner
from mtp.engine.runtime import Runtime
from mtp.target.interface import Tree, prefill
from mtp.target.selection import Targets
from mtp_kernels import backend, linear, topk
from mtp_kernels.formats import FORMATS
from mtp_kernels.quantize import quantize_blocks
from tests import bases, drafters, tiny

PROMPT, OPTIONS = tiny.random_ids(1, 9), {"max_new_tokens": 12}
KINDS = ["mtp", "eagle3", "dflash", "dspark"]


def as_on_a_gpu(backend=None, capture=tiny.replaying_capture):
    return Runtime(backend, capture, is_thorough=True)


def pair(kind, folder, backend="auto"):
    if kind == "mtp":
        return tiny.ernie_with_head(folder, layers=2, backend=backend)[:2]
    base = drafters.base_model()
    return base, mtp.load_head(base, drafters.save_drafter(folder, kind).folder, backend)


def decode_twice(runtime, base, head, prompt=PROMPT):
    """Return the last statistics and all warnings. The text must be plain decoding's."""
    expected = base.generate(prompt, **OPTIONS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            out = bases.generate(runtime, base, head, prompt, 3, lookup=False, **OPTIONS)
            assert torch.equal(out.sequences, expected)
    return out.stats, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("family", ["mistral", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_a_sound_base_passes_at_every_size(family):
    assert as_on_a_gpu().obstacle(bases.random_base(family, 1)) is None


@pytest.mark.parametrize("width", [1, 2, 32, 64])
def test_a_fault_at_one_width_is_found(width, monkeypatch):
    def run(backend, x, norm, weight, stock=linear.run):
        normed, logits = stock(backend, x, norm, weight)
        is_hit = norm.gain is not None and x.shape[1] == width
        return normed, torch.cat([logits[:, :-1], -logits[:, -1:]], 1) if is_hit else logits

    monkeypatch.setattr(linear, "run", run)
    stats, said = decode_twice(as_on_a_gpu("torch"), *tiny.guessable_model())
    assert stats.target == "general"
    assert ["logits differ" in message for message in said] == [True]


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_drafter_passes(kind, tmp_path):
    stats, said = decode_twice(as_on_a_gpu(), *pair(kind, tmp_path), tiny.random_ids(2, 9))
    assert (stats.target, said) == ("fused", [])


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("mtp", "wide"), ("mtp", "noise"), ("eagle3", "nan"), ("dflash", "wide"), ("dspark", "raise")],
)
def test_a_drafters_faulty_kernel_is_replaced(kind, fault, tmp_path, monkeypatch):
    def run(backend, x, norm, weight, ranking, noise, stock=topk.run):
        normed, tokens, chances = stock("torch", x, norm, weight, ranking, noise)
        if backend == "torch":
            return normed, tokens, chances
        if fault == "raise":
            raise RuntimeError("out of shared memory")
        is_hit = {"wide": x.shape[1] > 1, "noise": noise is not None}.get(fault)
        return (
            normed,
            tokens // 2 if is_hit else tokens,
            chances * (torch.nan if fault == "nan" else 1),
        )

    base, head = pair(kind, tmp_path)
    sound, _ = decode_twice(bases.graphed_runtime(), base, head)
    # The CPU's kernels are launched one by one here, as a GPU's are.
    for module in ("step", "published"):
        monkeypatch.setattr(f"mtp.draft.{module}.runner_for", eager_runner)
    monkeypatch.setattr(topk, "run", run)
    stats, said = decode_twice(as_on_a_gpu(), base, head)
    assert ["drafts with torch's slower operations" in message for message in said] == [True]
    assert (stats.target, sum(stats.drafted) > 0) == ("fused", True)
    assert stats.accepted[0] == sound.accepted[0]


def eager_runner(backend, dtype, *_):
    return EagerRunner(backend, dtype)


def capture_failing_after(count):
    captures = []

    def capture(function, device):
        captures.append(captured := tiny.replaying_capture(function, device))
        if len(captures) > count:
            raise CaptureError("another thread synchronised")
        return captured

    return capture


def test_where_no_graph_can_be_captured_one_warning_serves_for_the_head_too():
    runtime = as_on_a_gpu(capture=capture_failing_after(0))
    stats, said = decode_twice(runtime, *tiny.guessable_model())
    assert ["can't be captured" in message for message in said] == [True]
    assert (stats.target, stats.tokens_per_pass > 1) == ("general", True)


def test_a_capture_that_fails_later_costs_only_speed():
    """The warm-up before it has already advanced the recurrent states."""
    base, runtime = bases.random_base("qwen3_5_text", 0), Runtime(None, capture_failing_after(1))
    stats, said = decode_twice(runtime, base, None)
    assert ["run without one" in message for message in said] == [True]
    assert stats.target == "fused"


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_quantised_format_is_compared_with_torch(is_wrong, triton_device, monkeypatch, recwarn):
    from mtp_kernels.triton_ops import linear as kernels

    def launch(x, *others, stock=kernels.launch):
        normed, out = stock(x, *others)
        return normed, out.roll(1, 1) if is_wrong and len(x) == 1 else out

    monkeypatch.setattr(kernels, "launch", launch)
    monkeypatch.setattr(backend, "triton_failure", lambda _: None)
    matrix = torch.randn(16, 32, device=triton_device)
    weights = [quantize_blocks(matrix, FORMATS[name]) for name in ("Q4_0", "Q8_0")]
    try:
        causes = [backend.gpu_failure([matrix, weight]) for weight in weights]
    finally:
        backend._format_failure.cache_clear()
        backend._warn_of_formats.cache_clear()
    assert [cause is not None for cause in causes] == [is_wrong] * 2
    assert sum("quantised weights fail" in str(warning.message) for warning in recwarn) == is_wrong


@pytest.fixture
def variants(launches, monkeypatch):
    """Run no kernel. `with variants() as seen` collects what each launch would be compiled for."""
    from triton.runtime.interpreter import InterpretedFunction

    sets = []

    def note(kernel, *args, grid, warmup, **named):
        named |= zip(kernel.arg_names, args, strict=False)
        constants = {name: v for name, v in named.items() if name.isupper() or v is None}
        options = [named.get(name) for name in ("num_warps", "num_stages")]
        sets[-1].add(repr((kernel.fn.__name__, sorted(constants.items()), options)))
        if "token_ptr" in named:
            named["token_ptr"].zero_()
            named["probability_ptr"].fill_(0.1)

    @contextmanager
    def collecting():
        sets.append(set())
        yield sets[-1]

    monkeypatch.setattr(InterpretedFunction, "run", note)
    monkeypatch.setattr("mtp.target.checks.relative_error", lambda *_: 0.0)
    monkeypatch.setattr("mtp.draft.checks._agree", lambda *_: True)
    return collecting


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kv_heads"), [("qwen2", 32), ("qwen3_next", 2), ("quantised", 0)]
)
def test_decoding_launches_no_variant_that_was_not_checked(family, kv_heads, variants):
    sizes = {"num_attention_heads": 32, "num_key_value_heads": kv_heads, "head_dim": 16}
    sizes |= {"hidden_size": 32, "intermediate_size": 16}
    sizes |= {"num_experts": 512, "num_experts_per_tok": 10} if family == "qwen3_next" else {}
    if family == "quantised":
        base = bases.quantized_base("mixtral", 32)[0]
    else:
        base = bases.random_base(family, 0, **sizes).half()
    base.config.max_position_embeddings = 4096
    targets = Targets("triton", tiny.replaying_capture, is_thorough=True)
    with variants() as checked:
        assert targets.obstacle(base) is None
    with variants() as launched:
        for batch, length in [(1, 1), (1, 17), (1, 40), (1, 600), (3, 3), (16, 9), (70, 2)]:
            prompt = bases.prompt_batch(tiny.random_ids(batch, length))
            prefill(target := bases.opened(targets, base, prompt, "fused"), 4096)
            for width in (1, 2, 3, 7, 16, 31, 64, 100)[: 4 if batch > 16 else None]:
                tree = Tree([5] * width, [-1, *[0] * (width - 1)])
                target.forward(dict.fromkeys(range(batch), tree), {})
                target.commit({}, {})
    assert len(launched) > 15
    assert launched - checked == set()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [1, 7])
def test_drafting_launches_no_variant_that_was_not_checked(kind, batch, tmp_path, variants):
    (base, head), runtime = pair(kind, tmp_path, "triton"), as_on_a_gpu()
    with variants() as checked:
        bases.generate(runtime, base, head, tiny.random_ids(batch, 1), max_new_tokens=1)
    with variants() as launched:
        for length in (1, 3, 12, 30, 300):
            for shape, samples in [((7, True), False), ((3, False), True), ((20, True), True)]:
                ids, options = tiny.random_ids(batch, length), {"do_sample": samples}
                bases.generate(runtime, base, head, ids, *shape, max_new_tokens=4, **options)
    assert len(launched) > 10
    assert launched - checked == set()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_first_use_passes_on_a_real_gpu(kind, tmp_path, recwarn):
    base = pair(kind, tmp_path)[0].to("cuda", torch.bfloat16)
    out = mtp.generate(base, mtp.load_head(base, tmp_path), PROMPT.cuda(), **OPTIONS)
    assert out.stats.target == "fused"
    assert [w.message for w in recwarn if "slow" in str(w.message)] == []


@pytest.mark.gpu
def test_a_graph_on_a_real_gpu_outlives_cublas_workspaces():
    x = torch.randn(
        64, 1 << 15, device="cuda", dtype=torch.bfloat16
    )  # cuBLAS splits so long a sum.
    (product,), replay = capture_cuda_graph(lambda: (x @ x.T,), x.device)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    bystander = torch.zeros(1 << 26, device="cuda", dtype=torch.uint8)
    replay()
    torch.testing.assert_close(product, x @ x.T)
    assert not bystander.any()
