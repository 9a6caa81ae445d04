"""What every request passes first: it gets an id, shows its key, and has its body measured."""

import secrets
import uuid

from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mtp.server.errors import ApiError
from mtp.server.fields import Object
from mtp.server.reply import to_json

_REQUEST_ID = "x-request-id"
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(data: Object, status: int = 200) -> Response:
    return Response(to_json(data), status, _HEADERS.get(status), "application/json")


class Guard:
    """A plain ASGI middleware, as Starlette's own would pass each chunk through another task."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key and api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        request_id = headers.get(_REQUEST_ID) or str(uuid.uuid4())
        scope.setdefault("state", {})["request_id"] = request_id

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[_REQUEST_ID] = request_id
            await send(message)

        if self._key and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
            if not (scheme.lower() == b"bearer" and secrets.compare_digest(key, self._key)):
                message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
                app = json_response(ApiError(message, code="invalid_api_key").body(), 401)
        await app(scope, receive, send_with_id)


async def read_body(request: Request, limit: int) -> bytes:
    # A web page can post other types to this machine without the browser asking the server first.
    if not request.headers.get("content-type", "").partition(";")[0].strip().endswith("json"):
        raise ApiError("the body must be JSON; send it with `Content-Type: application/json`")
    message = f"the body has over {limit:,} bytes; send less, or raise the server's --max-body-size"
    chunks, size = [], 0
    async for chunk in request.stream():
        # A client that is still sending would see only a broken connection, so the rest is read.
        if (size := size + len(chunk)) <= limit:
            chunks.append(chunk)
    if size > limit:
        raise ApiError(message, status=413, code="request_too_large")
    return b"".join(chunks)


def parsed(body: bytes) -> Object:
    """Unlike `json`, this parser refuses a lone surrogate, which no tokenizer takes."""
    try:
        data = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON in Unicode: {error}") from error
    if not isinstance(data, dict):
        raise ApiError("the body must be a JSON object, with the request's fields")
    return data
