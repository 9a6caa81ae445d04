"""Setting up the comparison that `mtp eval` describes, and keeping its results."""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from transformers import PreTrainedModel

from mtp.checkpoint.settings import declared_layers
from mtp.cli.head import head_if_any, how_to_train, suggest_training
from mtp.cli.models import prepare
from mtp.cli.options import NO_HEAD, generate_options
from mtp.data.chat import encode_prompt
from mtp.draft.head import kind_of
from mtp.draft.model import DraftModel
from mtp.evaluate import prompts, table
from mtp.evaluate.comparison import WARM_UP_PROMPT, Comparison
from mtp.evaluate.compiled import with_compilation
from mtp.evaluate.environment import environment
from mtp.evaluate.methods import OTHER_CONVENTIONS, Method, with_head, with_transformers
from mtp.evaluate.names import FLOAT32, OURS, MethodName
from mtp.evaluate.summary import FORMAT_VERSION, summarise
from mtp.files import write_text
from mtp.generation.models import Models, load_base
from mtp.target.runner import context_length, input_device

_STANDARD_OUTPUT = Path("-")
_CONVENTIONS = [MethodName("head", (3,), convention) for convention in (None, *OTHER_CONVENTIONS)]
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Each writing of the results costs more than the last, so they get only this share of the time.
_WRITING_SHARE = 0.03


class Evaluation:
    def __init__(self, arguments: argparse.Namespace) -> None:
        """Check all that can be checked before the model loads, and then load it."""
        arguments.head = next(iter(arguments.heads), None)
        self._arguments = arguments
        self._options = generate_options(arguments) | {"max_new_tokens": arguments.max_new_tokens}
        _check_outputs(arguments)
        if MethodName("assistant") in (arguments.methods or ()) and not arguments.assistant:
            raise ValueError("the method assistant needs a model; name one with --assistant")
        chosen = prompts.sample(prompts.read_prompts(arguments.prompts), arguments.sample)
        self.models = Models(prepare(arguments))
        self.base, self.tokenizer = _without_stop_strings(self.models.ours), self.models.tokenizer
        self._has_head: bool | None = None  # Unknown until one of our methods looks for it.
        self._kinds: dict[str | None, str | None] = {}  # by source
        self._environment = environment(input_device(self.base))
        longest = context_length(self.base) - arguments.max_new_tokens
        self._batches = prompts.batches(
            chosen, self.tokenizer, arguments.batch_size, arguments.raw, longest
        )

    def run(
        self,
        more_peers: Sequence[Method] = (),
        versions: Mapping[str, str] = {},
        more_names: Sequence[MethodName] = (),
    ) -> None:
        """Measure and report. Whatever stops the run, the finished batches are reported."""
        self._environment["versions"] |= versions
        names = [*self._names(), *more_names]
        # Ours come first, so that a missing head is named before another model loads.
        ours = self._our_methods([name for name in names if name.family in OURS])
        methods = [*(ours.get(name) or self._peer(name) for name in names), *more_peers]
        comparison = Comparison(methods, self._options, self._arguments.seed)
        try:
            self._measure(comparison)
        finally:
            if comparison.runs:
                self._publish(self._report(comparison))

    def _names(self) -> list[MethodName]:
        arguments = self._arguments
        names = list(arguments.methods or ())
        if arguments.conventions:
            names += _CONVENTIONS
        elif not names:
            names += map(MethodName.parse, ("plain", "ours", "ours:0", "lookup:3", "lookup:10"))
            if declared_layers(self.base.config.to_dict()):
                names.append(MethodName("use_mtp"))
            if len(arguments.heads) > 1:  # At automatic depth, timing decides what is drafted.
                names.append(MethodName("head", (3,)))
        if MethodName("plain") in names:  # Then texts are compared.
            names.append(MethodName.parse(self.models.reference))
        if arguments.assistant:
            names.append(MethodName("assistant"))
        return [each for name in dict.fromkeys(names) for each in self._for_each_head(name)]

    def _for_each_head(self, name: MethodName) -> list[MethodName]:
        heads = self._arguments.heads
        if len(heads) < 2 or name.family not in OURS or name.numbers == (0,):
            return [name]
        return [
            replace(name, head=number)
            for number, source in enumerate(heads, 1)
            if (name.family, source) != ("head", NO_HEAD)
        ]

    def _our_methods(self, names: Sequence[MethodName]) -> dict[MethodName, Method]:
        arguments, methods = self._arguments, {}
        shared: dict[tuple[PreTrainedModel, str | None], DraftModel] = {}
        for name in names:
            base = self._plain_model() if name.variant == FLOAT32 else self.base
            source = arguments.heads[name.head - 1] if name.head else arguments.head
            is_foil = source == NO_HEAD and len(set(arguments.heads)) > 1
            size = None if is_foil else arguments.draft_vocab
            head = shared.get((base, source)) or head_if_any(base, source, arguments, size)
            if isinstance(head, DraftModel):
                shared[base, source] = head
            self._kinds[source] = None if head is None else kind_of(head)
            self._has_head = self._has_head or head is not None
            if head is None and name.family == "head":
                needy = "--conventions" if name in _CONVENTIONS and arguments.conventions else name
                if source == NO_HEAD:
                    raise ValueError(f"{needy} needs an MTP head; leave out --head {NO_HEAD}")
                raise ValueError(
                    f"{needy} needs an MTP head, and {arguments.model} has none; "
                    f"{how_to_train(arguments)}"
                )
            methods[name] = with_head(name, base, head)
        if self._has_head is False:
            suggest_training(arguments)
        return methods

    def _plain_model(self) -> PreTrainedModel:
        return _without_stop_strings(self.models.plain)

    def _peer(self, name: MethodName) -> Method:
        if name.family == "compiled":
            return with_compilation(name, self._plain_model())
        speculation: dict[str, Any] = {}
        if name.family == "lookup":
            keys = "prompt_lookup_num_tokens", "max_matching_ngram_size"
            speculation = dict(zip(keys, name.numbers, strict=False))
        elif name.family == "use_mtp":
            speculation = {"use_mtp": True}
        elif name.family == "assistant":
            speculation = self._assistant()
        return with_transformers(name, self._plain_model(), **speculation)

    def _assistant(self) -> dict[str, Any]:
        spec = replace(self.models.spec, source=self._arguments.assistant, revision=None)
        model, tokenizer = load_base(spec)
        model = _without_stop_strings(model)
        if len({m.config.get_text_config().vocab_size for m in (self.base, model)}) == 1:
            return {"assistant_model": model}
        tokenizers = {"tokenizer": self.tokenizer, "assistant_tokenizer": tokenizer}
        return {"assistant_model": model, **tokenizers}

    def _measure(self, comparison: Comparison) -> None:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        # No thread redraws the bar, since it would take time from whichever method was running.
        bar = Progress(
            *columns, console=Console(stderr=True), auto_refresh=False, speed_estimate_period=3600
        )
        with bar:
            task = bar.add_task("Warming up", total=len(self._batches))
            turn = [{"role": "user", "content": WARM_UP_PROMPT}]
            ids = encode_prompt(self.tokenizer, turn, raw=self._arguments.raw) or []
            comparison.warm_up([ids] * len(self._batches[0].rows))
            bar.update(task, description="Decoding", advance=0, refresh=True)
            path, due = self._arguments.json, -math.inf
            for _ in comparison.run(self._batches):
                if path not in (None, _STANDARD_OUTPUT) and (started := time.monotonic()) >= due:
                    write_text(path, json.dumps(self._report(comparison)) + "\n")
                    due = started + (time.monotonic() - started) / _WRITING_SHARE
                bar.update(task, advance=1, refresh=True)

    def _report(self, comparison: Comparison) -> dict[str, Any]:
        arguments, defaults = self._arguments, self.base.generation_config
        given = ("model", "revision", "head", "backend", "assistant", "load_in_4bit", "raw")
        settings = {name: getattr(arguments, name) for name in (*given, "batch_size", "seed")}
        settings |= {name: getattr(defaults, name, None) for name in _SAMPLING} | self._options
        ranked = _CONVENTIONS if arguments.conventions else []
        conventions = [each for name in ranked for each in self._for_each_head(name)]
        settings |= {
            **self.models.precision(),
            "quantize": arguments.quantize,
            "reference": self.models.reference,
            "heads": arguments.heads,
            "head_kinds": [self._kinds.get(source) for source in arguments.heads or [None]],
            "has_head": self._has_head,
            "prompts": arguments.prompts and arguments.prompts.name,
            "sample": sum(len(batch.rows) for batch in self._batches),
            "conventions": [str(name) for name in conventions],
        }
        names = [method.name for method in comparison.methods]
        return {
            "format_version": FORMAT_VERSION,
            "complete": len(comparison.runs) == len(self._batches),
            "settings": settings,
            "environment": self._environment,
            "skipped": comparison.skipped,
            **summarise(
                comparison.runs, names, not self._options["do_sample"], self.models.reference
            ),
            "runs": comparison.runs,
        }

    def _publish(self, report: dict[str, Any]) -> None:
        arguments = self._arguments
        # Files come first, as whoever reads the output may have gone. A full disk loses no figures.
        try:
            if arguments.json not in (None, _STANDARD_OUTPUT):
                write_text(arguments.json, json.dumps(report) + "\n")
            if arguments.plot:
                from mtp.evaluate.plot import draw  # matplotlib is slow to import.

                draw(report, arguments.plot)
        finally:
            table.show(report, Console(stderr=arguments.json == _STANDARD_OUTPUT))
            if arguments.json == _STANDARD_OUTPUT:
                print(json.dumps(report))


def _without_stop_strings(model: PreTrainedModel) -> PreTrainedModel:
    # transformers' peers look for them only after a whole pass, so the texts would differ.
    model.generation_config.stop_strings = None
    return model


def _check_outputs(arguments: argparse.Namespace) -> None:
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"can't draw {arguments.plot}; end its name in .png, .svg or .pdf")
    taken = [arguments.prompts.resolve()] if arguments.prompts else []
    for path in (arguments.json, arguments.plot):
        if path in (None, _STANDARD_OUTPUT):
            continue
        if path.resolve() in taken or (path.exists() and not path.is_file()):
            raise ValueError(f"the results would replace {path}; name another file for them")
        taken.append(path.resolve())
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
