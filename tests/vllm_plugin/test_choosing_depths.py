from mtp.vllm_plugin.schedule import best_schedule, with_schedule

TOKENS_PER_PASS = [1.0, 1.6, 1.9, 2.0]


def timed(fixed, per_row, sizes):
    return {size: [fixed + per_row * size * rows for rows in (1, 2, 3, 4)] for size in sizes}


def test_depth_falls_with_load_and_between_the_sizes_that_were_timed():
    # The last size at which one draft gains 3% is 123, with 1.6 * 223 / 346.
    schedule = best_schedule(timed(100, 1, (1, 16, 256)), TOKENS_PER_PASS)
    assert schedule == [[1, 2, 3], [3, 22, 2], [23, 123, 1], [124, 257, 0]]


def test_nothing_is_drafted_above_what_was_timed():
    assert best_schedule(timed(100, 0, (1, 8)), TOKENS_PER_PASS) == [[1, 8, 3], [9, 9, 0]]


def test_a_head_that_never_pays_still_gives_a_config_that_vllm_takes():
    config = with_schedule({}, best_schedule(timed(1, 10, (1,)), TOKENS_PER_PASS))
    assert config["num_speculative_tokens"] == 1
    assert config["num_speculative_tokens_per_batch_size"] == [[1, 2, 0]]
