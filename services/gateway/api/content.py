"""The parts that a message's content has in any format, and the text that the model reads for each."""

import base64
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Field

from fourstroke.common.formats.base import to_json
from fourstroke.gateway.api.sealing import unseal
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.schema import ByType, Many, OtherType, Shape

_MEDIA = re.compile("image|audio|video|screenshot")
_BOOKKEEPING = re.compile("type|status|id|.*_id|caller|execution|cache_control|signature|fingerprint")
_DATA_URL = re.compile(r"data:([^,]{0,200};base64),")


def notice(kind: str) -> str:
    """What stands in a message for something that is not text."""
    name = kind.removeprefix("input_").removesuffix("_url")
    return f"[{name.capitalize()} omitted: this model reads only text and cannot see it.]"


class ContentPart(Shape):
    def read(self) -> str | None:
        """None for an attachment that holds no text."""
        return ""


class TextPart(ContentPart):
    type: Literal["text", "input_text", "output_text", "summary_text", "reasoning_text"] = "text"
    text: str

    def read(self) -> str:
        return self.text


class RefusalPart(ContentPart):
    type: Literal["refusal"]
    refusal: str

    def read(self) -> str:
        return self.refusal


class ThinkingPart(ContentPart):
    type: Literal["thinking", "reasoning"]
    thinking: str | Many[TextPart] = Field("", validation_alias=AliasChoices("thinking", "reasoning", "text"))
    signature: str = ""

    def read(self) -> str:
        shown = self.thinking if isinstance(self.thinking, str) else "".join(p.text for p in self.thinking)
        return shown or unseal(self.signature)


class ToolReferencePart(ContentPart):
    type: Literal["tool_reference"]
    name: str = Field(validation_alias=AliasChoices("name", "tool_name"))

    def read(self) -> str:
        return self.name


class AgentTextPart(ContentPart):
    """Between Codex's agents. Only OpenAI's own servers encrypt it, into a Fernet token."""

    type: Literal["encrypted_content"]
    encrypted_content: str

    def read(self) -> str | None:
        return None if re.fullmatch(r"gAAAAA[\w=-]+", self.encrypted_content) else self.encrypted_content


class FileFields(Shape):
    filename: str = ""
    file_data: str = ""


class FilePart(FileFields, ContentPart):
    type: Literal["file", "input_file"]
    file: FileFields | None = None  # chat nests what Responses have in the part itself

    def read(self) -> str | None:
        file = self.file or self
        return _document("document", _decode(file.file_data), title=file.filename)


class OtherPart(OtherType, ContentPart):
    """It is passed on as JSON, so that nothing legible is lost to a type that is newer than this server."""

    model_config = ConfigDict(extra="allow")

    def legible(self) -> Json:
        fields = {key: value for key, value in self if not _BOOKKEEPING.fullmatch(key)}
        return {} if self.type == "redacted_thinking" else _without_opaque(fields)

    def read(self) -> str | None:
        fields = None if _MEDIA.search(self.type) else self.legible()
        return f"[{self.type}: {to_json(fields)}]" if fields else None


InnerContent = str | Many[Annotated[TextPart | OtherPart, ByType()]]


class DocumentSource(Shape):
    type: str = ""
    data: str = ""
    content: InnerContent = ""


class DocumentPart(ContentPart):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    def read(self) -> str | None:
        source = self.source
        if source.type == "content":
            text: str | None = "\n".join(read_texts(source.content))
        else:
            text = source.data if source.type == "text" else _decode(source.data)
        return _document("document", text, title=self.title, context=self.context)


class SearchResultPart(ContentPart):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: InnerContent = ""

    def read(self) -> str | None:
        return _document(self.type, "\n".join(read_texts(self.content)), title=self.title, source=self.source)


AnyPart = (
    TextPart
    | RefusalPart
    | ThinkingPart
    | ToolReferencePart
    | AgentTextPart
    | FilePart
    | DocumentPart
    | SearchResultPart
    | OtherPart
)
Content = str | Many[Annotated[AnyPart, ByType()]]


def read_texts(content: str | Iterable[AnyPart]) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [notice(part.type) if (text := part.read()) is None else text for part in content]


def _document(tag: str, text: str | None, **about: str) -> str | None:
    heading = "".join(f"{name.capitalize()}: {value}\n" for name, value in about.items() if value)
    return None if text is None else f"<{tag}>\n{heading}{text}\n</{tag}>"


def _decode(data: str) -> str | None:
    """A file's text, from base64 or a data URL. Its bytes decide, since clients guess media types badly."""
    url = _DATA_URL.match(data)
    try:
        text = base64.b64decode(data[url.end() :] if url else data).decode("utf-8-sig")
    except ValueError:
        return None
    return text if text and "\0" not in text and not text.startswith("%PDF-") else None


def _without_opaque(value: Any) -> Any:
    """Leaves out what is encrypted, encoded or empty."""
    if isinstance(value, list):
        return [_without_opaque(item) for item in value]
    if isinstance(value, dict) and value.get("type") != "base64":
        kept = {key: _without_opaque(item) for key, item in value.items() if not key.startswith("encrypted_")}
        return {key: item for key, item in kept.items() if item not in (None, {}, [])}
    is_encoded = isinstance(value, dict) or (isinstance(value, str) and _DATA_URL.match(value))
    return notice("data") if is_encoded else value
