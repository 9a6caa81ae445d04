import json
from itertools import pairwise

from mtp.cli.main import main
from mtp.evaluate.prompts import Prompt
from mtp.vllm_plugin import speculative_config
from mtp.vllm_plugin.tuning import Trial
from tests.vllm_plugin.engine import (
    IS_CPU_BUILD,
    SMALL,
    answer,
    cpu_build_only,
    engine,
    prompts,
)
from tests.vllm_plugin.planted import Reference


def test_load_crosses_each_step_of_the_default_schedule_both_ways(ernie, log):
    config = speculative_config(str(ernie.base))
    schedule = config["num_speculative_tokens_per_batch_size"]

    def depth(size):
        return [drafts for low, _, drafts in schedule if low <= size][-1]

    # One more request comes at each step until drafting pauses. Then one leaves at each.
    most = schedule[-1][0]
    stays = [range(2 * most + 18), *(range(1 + n, 2 * most + 6 - n) for n in range(1, most))]
    with engine(ernie.base, config, additional_config={}, max_num_seqs=most) as llm:
        answers = answer(llm, prompts(*range(9, 9 + most)), max_tokens=200, stays=stays)
    first, depths = answers[0], [drafts for *_, drafts in schedule]
    crossed = {(a, b) for a, b in pairwise(map(depth, first.batches)) if a != b}
    assert crossed == {*pairwise(depths), *pairwise(depths[::-1])}
    assert depths[-1] == 0

    # The reference never pauses, so these show that the head's cache was kept meanwhile.
    reference, alone = Reference(ernie, lookup=not IS_CPU_BUILD), Reference(ernie)
    for a in answers:
        assert a.tokens == reference.greedy(a.prompt, a.tokens)
        assert a.passes == reference.passes(a.prompt, a.tokens, [*map(depth, a.batches)])
    assert sum(first.passes[-10:]) > 15
    assert log[-1].endswith("(lookup needs vLLM 0.35)" if IS_CPU_BUILD else "with lookup")
    if not IS_CPU_BUILD:
        assert first.passes != alone.passes(
            first.prompt, first.tokens, [*map(depth, first.batches)]
        )


@cpu_build_only
def test_tuning_prints_only_a_config_and_an_engine_takes_it(ernie, capfd):
    options = json.dumps(SMALL | {"max_num_seqs": 3})
    capfd.readouterr()
    assert main(["vllm-config", str(ernie.base), "--tune", "--engine-args", options]) == 0
    printed = capfd.readouterr()
    config = json.loads(printed.out)
    assert all(f"{size} at once" in printed.err for size in (1, 2, 3))
    assert config["num_speculative_tokens_per_batch_size"][-1][1:] == [4, 0]
    with engine(ernie.base, config) as llm:
        [a] = answer(llm, prompts(9))
    assert a.tokens == Reference(ernie).greedy(a.prompt, a.tokens)


@cpu_build_only
def test_a_trial_counts_acceptance_and_stops_at_a_batch_that_the_cache_cannot_hold(ernie):
    config = speculative_config(str(ernie.base), num_draft_tokens=5)
    config["num_speculative_tokens_per_batch_size"] = [[1, 8, 5]]
    options = {"num_gpu_blocks_override": 20, "enable_prefix_caching": False}
    questions = [Prompt(n, "", ({"role": "user", "content": f"{n}?" * 40},)) for n in range(8)]
    with engine(ernie.base, config, **options) as llm:
        measured = Trial(llm.llm_engine, 0.0).run(questions, largest=8)
    assert list(measured.seconds) in ([1, 2], [1, 2, 4])
    gains = [b - a for a, b in pairwise(measured.tokens_per_pass)]
    assert 1 > gains[0] > gains[2] > 0.1
    assert len(gains) == 5
    assert all(times == sorted(times) for times in measured.seconds.values())
