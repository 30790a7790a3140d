"""How much one request may load of stored responses, which its own size says nothing about."""

from collections.abc import Iterable

from fourstroke.gateway.memory import TEXT_BYTES, WORK_PER_BYTE, expect_work, hold
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import count_values
from fourstroke.gateway.settings import GatewaySettings

TURN_BYTES = 4096  # counted for each response, since Redis does nothing else while it walks a chain
_HELD_PER_VALUE = 64


class LoadAllowance:
    """Half of what a body may hold. Lowered limits leave it alone, since a chain is how to send less."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._most_bytes = max(settings.max_body_bytes, GatewaySettings.max_body_bytes) // 2
        self._most_values = max(settings.max_json_values, GatewaySettings.max_json_values) // 2
        self.bytes_left = self._most_bytes
        self._values_left = self._most_values

    def take_bytes(self, size: int, turns: int, param: str) -> None:
        """Raises ApiError, also if the gateway has no memory for them."""
        self.bytes_left -= size + turns * TURN_BYTES
        if self.bytes_left < 0:
            raise self.refusal(param)
        hold(size * TEXT_BYTES)
        expect_work(size * WORK_PER_BYTE)

    def take_values(self, texts: Iterable[bytes], param: str, copies: int = 1) -> None:
        """Call it before they are parsed, and on a thread."""
        values = copies * sum(count_values(text, self._values_left) for text in texts)
        self._values_left -= values
        if self._values_left < 0:
            raise _too_much(f"{self._most_values} JSON values, as --max-json-values counts them", param)
        hold(values * _HELD_PER_VALUE)

    def refusal(self, param: str) -> ApiError:
        counted = f"{self._most_bytes} bytes, with {TURN_BYTES} more for each response"
        return _too_much(f"{counted} (see --max-body-bytes)", param)


def _too_much(limit: str, param: str) -> ApiError:
    problem = f"The stored responses that this request continues or refers to exceed {limit}."
    return ApiError(f"{problem} Begin a new conversation with what is still needed.", param, status=413)
