"""/v1/systemone, which transformers answers with its decision pipeline if it has one."""

from importlib.util import find_spec

from mtp.server.errors import ApiError
from mtp.server.fields import Object
from mtp.server.job import Call
from mtp.server.model import ServedModel
from mtp.server.prompts import check_length
from mtp.server.reply import wrong_model


def decision_call(model: ServedModel, body: Object) -> Call:
    if find_spec("transformers.decision") is None:
        raise ApiError("the server's transformers has no decisions; upgrade it", status=404)
    from transformers.cli.serving.systemone import SystemOneRequest
    from transformers.decision import DecisionConfig
    from transformers.pipelines.decision import DecisionPipeline

    request = SystemOneRequest.model_validate({"model": model.name} | body, strict=True)
    if request.model != model.name:
        raise wrong_model(model, request.model)
    check_length(model, str(request.state), "state")
    for question in request.questions.values():
        check_length(model, str(question), "questions")
    pipeline = DecisionPipeline(
        model=model.base,
        tokenizer=model.tokenizer,
        processor=model.processor,
        decision_config=DecisionConfig(),
        device=None if hasattr(model.base, "hf_device_map") else model.base.device,
    )
    inputs = pipeline.preprocess(request.model_dump(exclude={"model"}))
    lengths = [prompt["input_ids"].shape[-1] for prompt, _ in inputs["prompts"]]
    if max(lengths) > model.context:
        raise ApiError(f"the model's context holds {model.context} tokens; send less", "state")
    fixed = {"model": model.name, "usage": {"input_tokens": sum(lengths), "output_tokens": 0}}
    return Call(lambda: fixed | {"answers": pipeline.postprocess(pipeline.forward(inputs))})
