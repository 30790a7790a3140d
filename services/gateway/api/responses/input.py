"""A request's whole input: its own items, those that it refers to, and the responses that it continues."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from pydantic import TypeAdapter

from fourstroke.gateway.api.responses.body import InputTokensBody
from fourstroke.gateway.api.responses.ids import item_id
from fourstroke.gateway.api.responses.items import (
    Item,
    ReasoningItem,
    ReferenceItem,
    SettingsItem,
    TextOptions,
    ToolsItem,
)
from fourstroke.gateway.api.responses.tools import Toolbox
from fourstroke.gateway.api.transcript import Transcript
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import Conversation, Message
from fourstroke.gateway.response_store import History

_FEW_ITEMS = 256  # that are looked through on the event loop


@dataclass(frozen=True)
class ResponsesInput:
    body: InputTokensBody
    history: History | None
    referred: Mapping[str, Json]  # by id

    @cached_property
    def items(self) -> list[Item]:
        """The request's own, with each reference replaced."""
        found = dict(zip(self.referred, _reader().validate_python(list(self.referred.values())), strict=True))
        return [found.get(item.id, item) if is_reference(item) else item for item in self.body.items]

    @cached_property
    def toolbox(self) -> Toolbox:
        offered, found = list(self.body.tools), []
        for item in (item for run in self._runs for item in run if isinstance(item, ToolsItem)):
            if item.type == "tool_search_output":
                found += item.tools
            else:
                offered += item.tools
        return Toolbox(offered, found)

    @property
    def text_options(self) -> TextOptions:
        return next((update.text for update in self._updates if update.text), self.body.text)

    def conversation(self) -> Conversation:
        body = self.body
        messages = [message for run in self._runs for message in _read_messages(run)]
        if not messages:
            raise ApiError("input is missing or holds no message.", "input")
        efforts = (update.reasoning.effort for update in self._updates)
        return Conversation(
            [Message("system", body.instructions), *messages] if body.instructions else messages,
            self.toolbox.definitions,
            effort=next(filter(None, efforts), body.reasoning.effort),
            template_variables=body.reasoning.template_variables() | body.chat_template_kwargs,
            verbosity=self.text_options.verbosity or body.text.verbosity,
            drops_oldest=body.truncation == "auto",
        )

    def stored(self, response_id: str) -> list[Json]:
        return [
            item.stored() | {"id": item.id or item_id(item.type, response_id, "input", place)}
            for place, item in enumerate(self.items)
        ]

    @cached_property
    def _runs(self) -> list[list[Item]]:
        """The items of one input or one output. No message spans two of them."""
        turns = self.history.turns if self.history else ()
        return [*(_reader().validate_python(run) for turn in turns for run in turn), self.items]

    @property
    def _updates(self) -> list[SettingsItem]:
        """The latest comes first."""
        return [item for run in self._runs for item in run if isinstance(item, SettingsItem)][::-1]


@cache
def _reader() -> TypeAdapter[list[Item]]:
    return TypeAdapter(list[Item])


def _read_messages(items: Sequence[Item]) -> list[Message]:
    transcript = Transcript()
    for item in items:
        item.add_to(transcript)
    return transcript.messages()


def is_reference(item: Item) -> bool:
    """Clients that keep only summaries send reasoning back as an id with no text."""
    return isinstance(item, ReferenceItem) or (isinstance(item, ReasoningItem) and not item.text)
