import errno
import json
import math
import os
import shutil
import stat
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from torch.testing import assert_close

import mtp
from mtp.train.corpus import jobs
from mtp.train.objective import algebra
from mtp.train.objective.muon import Muon
from mtp.train.recipe import Recipe
from mtp.train.run import loop, pipeline, trainer
from mtp.train.run.result import draft_vocab
from mtp.train.run.trainer import Trainer
from mtp.train.start import new_head
from tests import tiny
from tests.draft.test_devices import Operators, lacking_on_mps
from tests.train.runs import shards, short_model, tokens_per_pass, train_tiny, weights, write_lines

quick = pytest.mark.usefixtures("no_plot")


def before_each_step(monkeypatch, action):
    step = Trainer.step

    def stepping(self, steps_left):
        action(self)
        return step(self, steps_left)

    monkeypatch.setattr(Trainer, "step", stepping)


def test_a_run_leaves_a_head_a_record_a_card_and_a_curve(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "STEPS_BETWEEN_CHECKS", 4)
    monkeypatch.setattr(loop, "SAVED_DTYPE", torch.float32)  # Rounding can turn a near tie.
    base = short_model()
    train_tiny(tmp_path, base, tokens=8000, recipe=Recipe(draft_vocab_size=250))
    assert tokens_per_pass(base, tmp_path) > 1.4
    head = mtp.load_head(base, tmp_path)
    assert len(head.draft_vocab) == 250
    assert head.config.draft_int8
    record = json.loads((tmp_path / "training.json").read_text())
    assert record["command"] == "the command"
    assert record["held_out_acceptance"][0] > 0.3
    assert [point["step"] for point in record["curve"]] == [0, 4, record["steps"]]
    assert head.config.acceptance == record["held_out_acceptance"]
    # All tokens are frequent here, so the estimate is close to the measurement.
    best = next(point for point in record["curve"] if point["step"] == record["best_step"])
    assert best["acceptance"] == pytest.approx(record["held_out_acceptance"], abs=0.02)
    card = (tmp_path / "README.md").read_text()
    assert f"{record['held_out_acceptance'][0]:.0%}" in card
    assert "mtp eval MODEL --head ." in card
    assert (tmp_path / "learning-curve.png").read_bytes().startswith(b"\x89PNG")


@quick
def test_an_interrupted_run_resumes_to_the_same_head(tmp_path, monkeypatch, clock):
    steps = []

    def interrupt_the_second(trainer):
        steps.append(trainer.steps_done)
        clock.spend(loop.SECONDS_BETWEEN_SAVES + 1)
        if len(steps) == 2:
            raise KeyboardInterrupt

    before_each_step(monkeypatch, interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path / "resumed", epochs=5)
    # A later release may have other defaults.
    resumed = train_tiny(tmp_path / "resumed", epochs=5, recipe=Recipe(learning_rate=1.0))
    assert steps[:4] == [0, 1, 1, 2]
    assert resumed == train_tiny(tmp_path / "whole", epochs=5)
    assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))


@quick
def test_a_disk_that_fills_at_any_write_costs_nothing_saved(tmp_path, monkeypatch):
    train_tiny(tmp_path / "whole", tokens=256, epochs=1)
    folder, fsync, failed = tmp_path / "full", os.fsync, set()

    def fail_once_for_each_file(descriptor):
        is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        for path in folder.rglob("*.partial/*.*") if is_file else ():
            if (
                path.is_file()
                and (key := (path, (path.parent.parent / path.name).exists())) not in failed
            ):
                failed.add(key)
                path.write_bytes(path.read_bytes()[:10])
                raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_once_for_each_file)
    messages = []
    while not (folder / "README.md").exists():
        try:
            train_tiny(folder, tokens=256, epochs=1)
        except OSError as error:
            messages.append(str(error))
    assert len(messages) == len(failed) >= 8
    assert all("No space" in message and "same command" in message for message in messages)
    assert not list(folder.rglob("*.partial"))
    assert_close(weights(folder), weights(tmp_path / "whole"))


@quick
def test_overwrites_no_other_work(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="not empty"):
        train_tiny(tmp_path)
    folder = tmp_path / "head"
    train_tiny(folder)
    tuned = short_model()
    tuned.model.layers[0].mlp.down_proj.weight.data *= 1.5
    for message, changes in [
        ("another fine-tune", {"base": tuned}),
        ("--epochs 3", {"epochs": 4}),
        ("--seed 0", {"seed": 1}),
        ("no --data", {"data": ("prompts.jsonl",)}),
        ("another model", {"base": short_model("qwen2")}),
        ("a float32 model", {"base": short_model().bfloat16()}),
    ]:
        with pytest.raises(FileExistsError, match=message):
            train_tiny(folder, **changes)
    with FileLock(folder / "run/lock"), pytest.raises(FileExistsError, match="is running"):
        train_tiny(folder)
    tiny.edit_json(folder / "run/run.json", format_version=4)
    with pytest.raises(ValueError, match="newer release"):
        train_tiny(folder)


@quick
def test_damaged_files_are_named_and_made_again_and_the_corpus_is_reused(tmp_path):
    first = train_tiny(tmp_path, tokens=1000)
    shard = shards(tmp_path)[0].path
    whole = shard.read_bytes()
    for path in (shard, tmp_path / "run/state.pt"):
        (tmp_path / "model.safetensors").unlink()  # Otherwise a finished run reads nothing.
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(ValueError, match=f"{path.name} is damaged.*delete it"):
            train_tiny(tmp_path, tokens=1000)
        path.unlink()
        if path == shard:
            assert train_tiny(tmp_path, tokens=1000) == first
    assert shard.read_bytes() == whole
    written = shard.stat().st_mtime_ns
    assert train_tiny(tmp_path, tokens=1000, epochs=5)["steps"] > first["steps"]
    assert shard.stat().st_mtime_ns == written


@quick
def test_a_loss_that_is_not_finite_stops_the_run_and_is_not_saved(tmp_path, monkeypatch):
    loss = trainer.distillation_loss
    monkeypatch.setattr(trainer, "distillation_loss", lambda *given: loss(*given) * math.nan)
    with pytest.raises(FloatingPointError, match="not finite at step 1"):
        train_tiny(tmp_path)
    saved = torch.load(tmp_path / "run/state.pt")["head"]
    assert all(tensor.isfinite().all() for tensor in saved.values())


@quick
def test_ends_with_the_best_head(tmp_path, monkeypatch):
    def ruin_the_third(trainer):
        if trainer.steps_done == 2:
            trainer.head.final_gain.data.neg_()

    monkeypatch.setattr(loop, "STEPS_BETWEEN_CHECKS", 1)
    before_each_step(monkeypatch, ruin_the_third)
    record = train_tiny(tmp_path, epochs=8)
    assert record["best_step"] <= 2 < record["steps"]
    assert record["curve"][-1]["acceptance"][0] < 0.05 < record["held_out_acceptance"][0]


@quick
def test_minutes_bound_the_corpus_and_the_training(tmp_path, monkeypatch, clock):
    seconds = 40
    base, rates, step, starts = short_model(), [], Muon.step, []
    # The first shard alone would take a minute.
    base.model.embed_tokens.register_forward_hook(
        lambda _, ids, __: clock.spend(0.02 + ids[0].numel() / 200)
    )

    def slow_step(self):
        rates.append(self.param_groups[0]["lr"] / Recipe().learning_rate)
        starts.append(clock.now)
        clock.spend(seconds / 50)
        step(self)

    monkeypatch.setattr(Muon, "step", slow_step)
    started = clock.now
    options = {"tokens": None, "epochs": 2, "fills_time": True, "recipe": Recipe(microbatches=1)}
    record = train_tiny(tmp_path, base, deadline=started + seconds, **options)
    assert 0.93 < (clock.now - started) / (seconds - pipeline._EXIT_SECONDS) <= 1
    assert record["epochs"] > 2
    assert 0.3 * seconds < starts[0] - started < 0.5 * seconds
    assert rates[-1] < 0.1 < 0.7 < max(rates)
    # Whole rows are worth more than many beginnings.
    assert min(shards(tmp_path)[0].lengths()) > 48
    assert record["held_out_acceptance"][0] > 0.2
    assert train_tiny(tmp_path, base, deadline=clock.now + 60, **options) is None


@quick
def test_a_short_shard_is_completed_before_training_anew(tmp_path, clock):
    def anew(folder, **changes):
        (folder / "run/state.pt").unlink()
        return train_tiny(folder, epochs=1, **changes)

    train_tiny(tmp_path / "small", epochs=1)
    assert anew(tmp_path / "small", tokens=3200)["corpus_tokens"] == 3200

    folder, base = tmp_path / "timed", short_model()
    base.model.embed_tokens.register_forward_hook(lambda _, x, __: clock.spend(x[0].numel() / 50))
    options = {"base": base, "tokens": None}
    options["data"] = (write_lines(tmp_path / "data.jsonl", [{"prompt": "Why?"}] * 100),)
    train_tiny(folder, epochs=1, deadline=clock.now + 100, **options)
    count = len(shards(folder)[0].lengths())
    anew(folder, deadline=clock.now + 60, **options)  # Less time must lose nothing.
    assert len(shards(folder)[0].lengths()) == count < 100
    anew(folder, **options)
    assert len(shards(folder)[0].lengths()) == 100


@quick
def test_says_when_there_was_no_time_for_a_step(tmp_path, monkeypatch, clock):
    monkeypatch.setattr(Trainer, "start", lambda self, deadline: clock.spend(100))
    with pytest.warns(UserWarning, match="before the first step"):
        assert train_tiny(tmp_path, deadline=clock.now + 100)["steps"] == 0


@quick
def test_a_run_without_a_step_leaves_the_earlier_head(tmp_path, monkeypatch, clock):
    train_tiny(tmp_path, epochs=1)
    trained = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "run/state.pt").unlink()
    monkeypatch.setattr(Trainer, "start", lambda self, deadline: clock.spend(100))
    with pytest.raises(ValueError, match="left as it is"):
        train_tiny(tmp_path, epochs=1, deadline=clock.now + 100)
    assert (tmp_path / "model.safetensors").read_bytes() == trained


@quick
def test_names_a_time_that_is_too_short(tmp_path, clock):
    with pytest.raises(ValueError, match="more --minutes"):
        train_tiny(tmp_path, deadline=clock.now)


@quick
def test_states_past_the_limit_are_computed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "SHARD_SHAPES", ((32, 64),))
    train_tiny(tmp_path / "stored", tokens=4000, epochs=1)
    train_tiny(tmp_path / "limited", tokens=4000, epochs=1, max_state_bytes=3000 * 2 * 64)
    assert [shard.has_states for shard in shards(tmp_path / "limited")] == [True, False]
    assert_close(weights(tmp_path / "limited"), weights(tmp_path / "stored"), atol=4e-3, rtol=0.01)


@quick
def test_trains_in_bf16_where_that_is_fast(tmp_path, monkeypatch):
    records, iterated, addmm = {}, set(), torch.addmm  # of Muon's iteration
    monkeypatch.setattr(torch, "addmm", lambda *a, **k: iterated.add(a[0].dtype) or addmm(*a, **k))
    for name, features in {"float32": {"avx2": True}, "bfloat16": {"amx_bf16": True}}.items():
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda features=features: features)
        records[name] = train_tiny(tmp_path / name)
        assert records[name]["precision"] == name
        assert iterated.pop() == getattr(torch, name)
    exact, rounded = (record["curve"][-1]["loss"] for record in records.values())
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.02)


@quick
@pytest.mark.parametrize("layers", [1, 2])
def test_init_continues_from_a_native_head(tmp_path, monkeypatch, recwarn, layers):
    base, native, _ = tiny.ernie_with_head(tmp_path / "ernie", layers)
    base.config.max_position_embeddings, begun = 64, []
    before_each_step(monkeypatch, lambda t: begun.append(t.head.layers[0].qkv.detach().clone()))
    record = train_tiny(tmp_path / "head", base, init=str(tmp_path / "ernie"))
    assert torch.equal(begun[0], native.layers[0].qkv)
    assert not torch.equal(begun[1], begun[0])
    config = mtp.load_head(base, tmp_path / "head").config
    changed = {name: vars(config)[name] for name in ("draft_int8", "acceptance")}
    changed |= {"max_position_embeddings": 64, "num_nextn_predict_layers": 1}
    assert config == replace(native.config, **changed)
    assert record["recipe"]["copying_weight"] == 0
    assert any("has 2 layers" in str(note.message) for note in recwarn) == (layers == 2)


@quick
def test_init_warns_of_an_unrelated_bases_head(tmp_path):
    base = short_model()
    train_tiny(tmp_path / "other", base, epochs=1)
    base.model.embed_tokens.weight.data.neg_()
    with pytest.warns(UserWarning, match="differ entirely"):
        train_tiny(tmp_path / "head", base, init=str(tmp_path / "other"), epochs=1)


@quick
@pytest.mark.filterwarnings("error::UserWarning")
def test_init_repairs_a_head_after_a_fine_tune(tmp_path):
    base = short_model()
    train_tiny(tmp_path / "before", base, recipe=Recipe(rope_theta=1e4))
    base.model.embed_tokens.weight.data *= 1.05
    base.model.norm.weight.data.uniform_(0.1, 1.9)
    record = train_tiny(
        tmp_path / "after",
        base,
        init=str(tmp_path / "before"),
        epochs=12,
        recipe=Recipe(adapting_rate=0.02, microbatches=2),
    )
    adaptation = record["adaptation"]
    assert record["tokens_per_pass"] == adaptation["after"] > 1.05 * adaptation["before"]
    assert record["recipe"]["copying_weight"] > 0  # as that head's own record says
    assert record["held_out_acceptance"][0] > record["curve"][0]["acceptance"][0] + 0.05
    mtp.load_head(base, tmp_path / "after")  # It now belongs to this base, and so doesn't warn.


@quick
def test_adapting_never_leaves_a_worse_head(tmp_path, monkeypatch):
    base = short_model()
    train_tiny(tmp_path / "before", base, epochs=1, recipe=Recipe(draft_vocab_size=200))
    before_each_step(monkeypatch, lambda trainer: trainer.head.final_gain.data.abs_().neg_())
    # The quick checks are fooled, so only the comparison at the end can tell.
    monkeypatch.setattr(loop, "quick_acceptance", lambda *_: [0.5] * 3)
    record = train_tiny(tmp_path / "after", base, init=str(tmp_path / "before"), seed=1, epochs=1)
    adaptation = record["adaptation"]
    assert (adaptation["verdict"], record["best_step"]) == ("none", 0)
    assert adaptation["after"] < adaptation["before"] == record["tokens_per_pass"]
    assert_close(weights(tmp_path / "after"), weights(tmp_path / "before"), atol=0, rtol=0)


def test_an_adapted_draft_vocabulary_keeps_what_it_has_room_for():
    counts = torch.tensor([0, 0, 5, 0, 1, 0, 0, 0])
    assert draft_vocab(counts, 4, [], None).tolist() == [0, 1, 2, 4]
    assert draft_vocab(counts, 9, [], {"draft_vocab": torch.tensor([2, 5, 6, 7])}).tolist() == [
        2,
        4,
        5,
        6,
    ]
    assert draft_vocab(counts, 4, [], {"draft_vocab": None}) is None


@quick
def test_what_people_put_in_a_runs_folder_is_kept(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    mine = tmp_path / "run/head/mine.txt"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(FileExistsError, match="not empty"):
        train_tiny(tmp_path)
    assert files() == {mine: b"mine"}

    folder = tmp_path / "head"
    train_tiny(folder, tokens=256, epochs=1)
    (folder / "README.md").write_text("edited")
    shutil.copytree(mine.parent, folder / "run/head")
    tiny.guessable_model()[1].save_pretrained(folder)
    before = files()
    assert train_tiny(folder, tokens=256, epochs=1) is None
    assert files() == before
    (folder / "run/state.pt").unlink()
    with pytest.raises(FileExistsError, match="move the head"):
        train_tiny(folder, tokens=256, epochs=1)
    assert files().items() <= before.items()

    for name in ("config.json", "model.safetensors"):
        (folder / name).unlink()
    with pytest.warns(UserWarning, match="README.md may have been edited"):
        train_tiny(folder, tokens=256, epochs=1)
    assert (folder / "README.md").read_text() == "edited"
    assert (folder / "run/head/mine.txt").exists()


@quick
def test_a_head_that_is_saved_there_during_the_run_is_kept(tmp_path, monkeypatch):
    other = tiny.guessable_model()[1]
    before_each_step(monkeypatch, lambda _: other.save_pretrained(tmp_path))
    with pytest.raises(FileExistsError, match="move the head"):
        train_tiny(tmp_path, epochs=1)
    assert torch.equal(
        weights(tmp_path)["model.mtp_linear_proj.0.weight"], other.layers[0].projection
    )


def test_training_that_cannot_fit_is_refused_before_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "free_bytes", lambda *_: 1000)
    with pytest.raises(ValueError, match=r"needs about .* MB on cpu.*1.0 kB are free"):
        train_tiny(tmp_path)
    assert not shards(tmp_path)


@quick
def test_a_half_precision_bases_matrices_are_not_copied(tmp_path):
    base = short_model().bfloat16()
    head = new_head(base)
    assert head.output.data_ptr() == base.lm_head.weight.data_ptr()
    assert head.embeddings.data_ptr() == base.model.embed_tokens.weight.data_ptr()
    assert {parameter.dtype for parameter in head.parameters()} == {torch.float32}
    assert train_tiny(tmp_path, base, epochs=1)["held_out_acceptance"][0] > 0.3


@quick
def test_what_a_mac_lacks_runs_on_the_cpu(tmp_path, monkeypatch):
    base = short_model()
    with Operators() as used:
        train_tiny(tmp_path, base, tokens=200, epochs=1)
    # Fused attention is dispatched by device.
    lacking = {name for name in lacking_on_mps() if "flash_attention_for_cpu" not in name}
    places = {place.rpartition(":")[0] for name, place in used.places.items() if name in lacking}
    assert places <= {algebra.__file__}

    seen, eye = [], torch.eye(3)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: seen.append(x.device.type) or eye)
    matrix = torch.empty(3, 3, device="meta")
    results = [
        *algebra.eigh(matrix),
        *algebra.singular_vectors(matrix),
        algebra.ridge(matrix, matrix, 1),
    ]
    assert seen == ["meta"] * 4
    assert all(result.is_meta for result in results)
