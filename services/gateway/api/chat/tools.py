"""The tools of a chat completion, and the ways to choose among them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from fourstroke.gateway.api.tools import custom_parameters
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import describe_tool
from fourstroke.gateway.protocol.schema import ByType, Many, Name, Shape


class Function(Shape):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    _order: list[str] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Templates write a tool's keys in the order that the client gave them."""
        function = validate(data)
        function._order = [key for key in data if key in cls.model_fields]
        return function

    def definition(self) -> Json:
        return describe_tool(**{key: getattr(self, key) for key in self._order})


class FunctionTool(Shape):
    type: Literal["function"] = "function"
    function: Function
    defer_loading: bool | None = None

    def definition(self) -> Json:
        return self.function.definition() | describe_tool(defer_loading=self.defer_loading)


class CustomGrammar(Shape):
    syntax: str | None = None
    definition: str | None = None


class CustomFormat(Shape):
    grammar: CustomGrammar = Field(default_factory=CustomGrammar)


class Custom(Shape):
    name: Name
    description: str | None = None
    format: CustomFormat = Field(default_factory=CustomFormat)


class ChatCustomTool(Shape):
    type: Literal["custom"]
    custom: Custom

    def definition(self) -> Json:
        custom, grammar = self.custom, self.custom.format.grammar
        parameters = custom_parameters(grammar.syntax, grammar.definition)
        return describe_tool(name=custom.name, description=custom.description, parameters=parameters)


ChatTool = Annotated[FunctionTool | ChatCustomTool, ByType()]


class FunctionName(Shape):
    name: str


class NamedChoice(Shape):
    type: Literal["function", "custom"] = "function"
    function: FunctionName = Field(validation_alias=AliasChoices("function", "custom"))


class AllowedTools(Shape):
    mode: Literal["auto", "required"]
    tools: Many[NamedChoice]


class AllowedChoice(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools
