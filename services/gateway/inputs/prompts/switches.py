"""A request's switches for reasoning become the variables that its template reads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import Conversation, Effort

_EFFORTS: tuple[str, ...] = get_args(Effort)[1:]  # rising; "none" is a switch, not a level
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class ThinkingSwitches:
    defaults: Mapping[str, Any]  # the server's
    literals: Collection[str]  # the template's, among which are the efforts that it knows
    can_stop: bool = True

    def variables(self, conversation: Conversation) -> Json:
        """Later sources win: the server's defaults, the request's fields, its template variables."""
        given = conversation.template_variables
        if taken := [name for name in _OWN_VARIABLES if given.get(name) is not None]:
            raise ApiError(f"Set {taken[0]} on the request itself.", f"chat_template_kwargs.{taken[0]}")
        asked = {"enable_thinking": conversation.thinking, "reasoning_effort": conversation.effort}
        switches: Json = {}
        for source in (self.defaults, asked, given):
            layer = {name: value for name, value in source.items() if value is not None}
            if layer.get("reasoning_effort") == "none":
                del layer["reasoning_effort"]
                layer.setdefault("enable_thinking", False)
            elif source is asked and "reasoning_effort" in layer:
                layer.setdefault("enable_thinking", True)
            if "enable_thinking" in layer:
                layer.setdefault("thinking", layer["enable_thinking"])  # DeepSeek's name for it
            switches |= layer
            if not self.can_stop and not layer.get("enable_thinking", True):
                switches.pop("reasoning_effort", None)
        if known := [effort for effort in _EFFORTS if effort in self.literals]:
            if not self.can_stop and not switches.get("enable_thinking", True):
                switches.setdefault("reasoning_effort", known[0])
            if switches.get("reasoning_effort") in _EFFORTS:
                switches["reasoning_effort"] = _nearest(switches["reasoning_effort"], known)
        return switches


def _nearest(effort: str, known: list[str]) -> str:
    """GLM-5.2 takes a level that it does not name for Max, so round up only to the next that it does."""
    enough = _EFFORTS[_EFFORTS.index(effort) :]
    return next((level for level in known if level in enough), known[-1])
