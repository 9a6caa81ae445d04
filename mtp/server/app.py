"""The routes."""

from collections.abc import Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from mtp.server.completions import ChatCompletion, Completion
from mtp.server.decisions import decision_call
from mtp.server.errors import ApiError
from mtp.server.fields import Body, ChatBody, CompletionBody, Object, ResponseBody
from mtp.server.guard import Guard, json_response, parsed, read_body
from mtp.server.model import ServedModel
from mtp.server.reply import Reply, event, wrong_model
from mtp.server.responses import ResponseItems
from mtp.server.service import Exchange, Service


def build_app(model: ServedModel, service: Service, api_key: str | None) -> FastAPI:
    app = FastAPI(title="mtp serve")
    app.add_middleware(Guard, api_key=api_key)
    is_local = Path(str(model.base.name_or_path)).exists()
    card: Object = {"id": model.name, "object": "model", "created": 0}
    card["owned_by"] = "local" if is_local else model.name.rpartition("/")[0]
    card["status"] = {"value": "loaded"}

    def exchange(kind: Callable[..., Reply], fields: type[Body]) -> Response:
        return Exchange(service, lambda body, name: kind(model, fields.model_validate(body), name))

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return exchange(ChatCompletion, ChatBody)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return exchange(Completion, CompletionBody)

    @app.post("/v1/responses")
    async def responses() -> Response:
        return exchange(ResponseItems, ResponseBody)

    @app.post("/v1/systemone")
    async def decisions() -> Response:
        return Exchange(service, lambda body, _: decision_call(model, body))

    @app.get("/v1/models")
    @app.options("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if name != model.name:
            raise wrong_model(model, name, status=404)
        return json_response(card)

    @app.post("/load_model")
    async def load_model(request: Request) -> Response:
        name = parsed(await read_body(request, service.limits.body_bytes)).get("model")
        if name is None:
            raise ApiError("`model` is missing; give the model's name", "model", status=422)
        state: Object = {"status": "ready", "cached": True}
        if name != model.name:
            state = {"status": "error", "message": str(wrong_model(model, name))}
        return Response(event(state | {"model": name}), media_type="text/event-stream")

    @app.post("/reset")
    async def reset() -> Response:
        service.worker.clear_cache()
        return json_response({"status": "ok"})

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return json_response(error.body(), error.status)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"this server has no route {request.method} {request.url.path}; /docs lists them"
        return json_response(ApiError(message).body(), error.status_code)

    return app
