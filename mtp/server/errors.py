"""Errors in OpenAI's shape. `detail` repeats the message, for clients of transformers' server."""

import logging
import re
from typing import Any

from pydantic import ValidationError

from mtp.errors import first_line

_TYPE_LABEL = re.compile(r"\[|^str$|^constrained-")  # pydantic's, for a branch of a union
_LONGEST_MESSAGE = 600  # A library's message may quote a whole image.


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error, "detail": str(self)}


def unsupported(field: str, remedy: str = "leave it out") -> ApiError:
    message = f"this server can't honour `{field}`; {remedy}"
    return ApiError(message, field, code="unsupported_parameter")


def as_api_error(error: Exception) -> ApiError:
    """A ValueError is the request's fault, and so are scores that leave no token to choose."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        return _invalid_field(error)
    is_theirs = isinstance(error, FloatingPointError | ValueError)
    return ApiError(first_line(error)) if is_theirs else server_error(error)


def server_error(error: Exception) -> ApiError:
    """Only the log gets the details, which may name local paths."""
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    return ApiError(f"the server failed with {type(error).__name__}; see its log", status=500)


def _invalid_field(error: ValidationError) -> ApiError:
    # Each branch of a union has an error, and the one that got furthest is the one that was meant.
    errors = error.errors(include_url=False, include_input=False)
    same_field = [each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]]
    worst = max(same_field, key=lambda each: len(each["loc"]))
    path = [str(part) for part in worst["loc"] if not _TYPE_LABEL.search(str(part))]
    cause = worst["msg"].removeprefix("Value error, ")
    if worst["type"] == "extra_forbidden":
        is_misnamed = path == ["repeat_penalty"]  # llama-server's name
        return unsupported(".".join(path), *["call it `repetition_penalty`"] * is_misnamed)
    return ApiError(f"`{'.'.join(path)}` is not valid: {cause}", path[0])
