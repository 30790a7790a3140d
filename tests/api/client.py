"""Talks HTTP to a running server, and checks the shape of whatever comes back."""

import contextlib
import json

import httpx
from openai.types.chat import ChatCompletion, ChatCompletionChunk

CHAT, REPLAY, COMPLETIONS = "/v1/chat/completions", "/v1/chat/completions/replay", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HI = [{"role": "user", "content": "Hi"}]
NO_THINKING = {"thinking": {"type": "disabled"}}
ENDLESS = {"prompt": "Go", "max_tokens": 10**6, "ignore_eos": True}


class Client(httpx.Client):
    def __init__(self, server, folder, key=None, **options):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=server.url, headers=headers, timeout=120, trust_env=False, **options)
        self.server, self.folder, self.url = server, folder, server.url

    def ask(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, status=400, **body):
        response = self.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()["error"]

    @contextlib.contextmanager
    def opened(self, path, **body):
        """The lines of a stream that the server has accepted."""
        with self.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            yield lines_of(response)

    def events(self, path, **body):
        with self.opened(path, **body) as lines:
            return read_events(lines, done=path not in (MESSAGES, RESPONSES))

    def complete(self, **body):
        return self.ask(COMPLETIONS, return_token_ids=True, **body)["choices"][0]

    def chat(self, path=CHAT, stream=False, **body):
        """The first choice, in the form that the shared parsing cases expect."""
        body.setdefault("messages", HI)
        return join_chunks(self.events(path, **body)) if stream else read_message(self.ask(path, **body))

    def tokenize(self, text):
        return self.ask("/tokenize", prompt=text)["tokens"]


def lines_of(response):
    """httpx's own lines also end at U+0085 and U+2028, which are ordinary characters in an event."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from (line.decode() for line in lines)
    assert not rest


def read_events(lines, done=True):
    data, name = [], None
    for line in lines:
        field, _, value = line.partition(": ")
        if field == "event":
            name = value
        elif field == "data":
            data.append(value if value == "[DONE]" else json.loads(value))
            assert done or data[-1]["type"] == name
    if done:
        assert data.pop() == "[DONE]"
    return data


def read_message(completion):
    ChatCompletion.model_validate(completion, strict=True)
    choice = completion["choices"][0]
    message = choice["message"]
    assert message["reasoning"] == message["reasoning_content"]
    assert message.get("tool_calls") != []
    calls = message.get("tool_calls", [])
    return _summary(message["reasoning"], message["content"], calls, choice["finish_reason"])


def join_chunks(chunks):
    reasoning, content, calls, finish = [], [], [], None
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    for chunk in chunks:
        for choice in ChatCompletionChunk.model_validate(chunk, strict=True).choices:
            assert finish is None
            delta, finish = choice.delta.model_dump(), choice.finish_reason
            assert delta.get("reasoning") == delta.get("reasoning_content")
            assert delta["tool_calls"] != []
            reasoning.append(delta.get("reasoning") or "")
            content.append(delta["content"] or "")
            for call in delta["tool_calls"] or ():
                if call["index"] == len(calls):
                    calls.append(call)
                    continue
                assert (call["index"], call["id"], call["function"]["name"]) == (len(calls) - 1, None, None)
                calls[-1]["function"]["arguments"] += call["function"]["arguments"]
    if finish == "length" and calls and not _is_json(calls[-1]["function"]["arguments"]):
        calls.pop()  # its beginning was sent before the cut
    return _summary("".join(reasoning), "".join(content), calls, finish)


def _summary(reasoning, content, calls, finish):
    assert len({call["id"] for call in calls if call["id"]}) == len(calls)
    functions = [call["function"] for call in calls]
    return {
        "reasoning": (reasoning or "").strip() or None,
        "content": (content or "").strip() or None,
        "tool_calls": [{"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions],
        "finish_reason": finish,
    }


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
