"""A way to render requests without a server, and short ways to write them."""

import json

from fourstroke.gateway.api.chat.body import ChatBody
from fourstroke.gateway.api.messages.body import MessagesBody
from fourstroke.gateway.api.responses.body import ResponsesBody
from fourstroke.gateway.api.responses.input import ResponsesInput
from fourstroke.gateway.http.bodies import parse_body
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.inputs.processor import InputProcessor
from fourstroke.gateway.settings import GatewaySettings

READ_FILE = {
    "name": "files__read",
    "description": "Read a file.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}


class Front:
    """A gateway's work up to the point where it would call the other services."""

    def __init__(self, folder, **flags):
        self.settings = GatewaySettings(model=str(folder), **flags)
        self.model = ServedModel.load(self.settings)
        self.processor = InputProcessor(self.model, self.settings)

    def parse(self, shape, fields):
        return parse_body(json.dumps(fields).encode(), shape, self.settings)

    def request(self, shape, fields):
        body = self.parse(shape, fields)
        if shape is not ResponsesBody:
            return body.to_request()
        source = ResponsesInput(body, None, {})
        return body.to_request(source.conversation(), source.text_options.format)

    def jobs(self, shape=ChatBody, context=8192, **fields):
        return self.processor.process(self.request(shape, fields), "id", context).jobs

    def ids(self, request):
        return list(self.processor.tokenize(request).ids[0])

    def text(self, request):
        return self.model.vocabulary.decode(self.ids(request))

    def chat(self, messages, **fields):
        return self.parse(ChatBody, {"messages": messages, **fields}).to_request()


def from_chat(front, **fields):
    return front.text(front.chat(**fields))


def from_messages(front, **fields):
    return front.text(front.parse(MessagesBody, {"max_tokens": 1, **fields}).to_request())


def from_responses(front, **fields):
    return front.text(front.request(ResponsesBody, fields))


def text(content):
    return {"type": "text", "text": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def function(definition):
    return {"type": "function", "function": definition}


def call(name, arguments, id="call_1"):
    return {"id": id, **function({"name": name, "arguments": arguments})}
