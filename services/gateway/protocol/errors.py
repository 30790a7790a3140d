"""What a client is told when its request is not answered, in OpenAI's and in Anthropic's shape."""

from typing import Any

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class ApiError(Exception):
    """The message says what to change; `param` is the path of the field that holds the mistake."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}


class ContextOverflow(ApiError):
    """Agents compact their history when they recognise this error, so its words and code are fixed."""

    def __init__(self, tokens: int, context: int, param: str) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens. However, your request has {tokens} "
            "input tokens, so the prompt is too long to leave room for an answer. Please reduce its length.",
            param,
            code="context_length_exceeded",
        )
        self._tokens = tokens
        self._most = min(context, tokens - 1)  # a prompt that fills the context is one token too long

    def for_anthropic(self) -> dict[str, Any]:
        return ApiError(f"prompt is too long: {self._tokens} tokens > {self._most} maximum").for_anthropic()


def quote(text: str) -> str:
    """A client's text, made short and safe enough for a message."""
    return repr(text if len(text) <= 200 else text[:200] + "...")
