"""How much one request may load of stored responses, which its own size says nothing about."""

from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import CONTAINER_WEIGHT, has_more_values
from fourstroke.gateway.response_store.turns import TurnRecord
from fourstroke.gateway.settings import GatewaySettings

TURN_BYTES = 4096  # counted for each response, since Redis does nothing else while it walks a chain
_BYTES_DIVISOR, _VALUES_DIVISOR = 2, 4


class LoadAllowance:
    """It grows with the limits of a body. It does not shrink with them: a chain is how to send less."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._most_bytes = max(settings.max_body_bytes, GatewaySettings.max_body_bytes) // _BYTES_DIVISOR
        self._most_values = max(settings.max_json_values, GatewaySettings.max_json_values) // _VALUES_DIVISOR
        self.bytes_left = self._most_bytes
        self._texts: list[bytes] = []

    def take_turn(self, messages: bytes | None, outputs: bytes | None) -> TurnRecord:
        """Redis has checked that it fits."""
        record = TurnRecord(messages or b"", outputs or b"")
        self.bytes_left -= TURN_BYTES + sum(map(len, record))
        self._texts += record
        return record

    def take_copies(self, text: bytes, copies: int) -> None:
        self.bytes_left -= len(text) * copies
        if self.bytes_left < 0:
            raise self.refusal("input")
        self._texts.append(text * copies)

    def check_values(self, param: str) -> None:
        """Of all that was taken. Call it before parsing, and on a thread."""
        if has_more_values(b"".join(self._texts), self._most_values):
            counted = (
                f"{self._most_values} JSON values, with an array or object counted as {CONTAINER_WEIGHT}"
            )
            raise _too_much(f"{counted} (see --max-json-values)", param)

    def refusal(self, param: str) -> ApiError:
        counted = f"{self._most_bytes} bytes, with {TURN_BYTES} more for each response"
        return _too_much(f"{counted} (see --max-body-bytes)", param)


def _too_much(limit: str, param: str) -> ApiError:
    problem = f"The stored responses that this request continues or refers to exceed {limit}."
    return ApiError(f"{problem} Begin a new conversation with what is still needed.", param, status=413)
