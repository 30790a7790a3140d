"""The tokens behind a reply's content are told apart from those of its reasoning and calls."""

from fourstroke.gateway.api.content_tokens import ContentTokens
from fourstroke.gateway.engine.reply import Choice


def test_each_stretch_of_content_gets_its_own_tokens(front):
    vocabulary = front.model.vocabulary
    output = ["a</think>", "\n", "a", "é", "<tool_call>f<arg_key>a</arg_key></tool_call>", "a"]
    thought, margin, first, second, call, last = (list(vocabulary.encode([each], 99)) for each in output)
    choice = Choice(0, [], tokens=thought + margin + first + second[:1], reasoning_tokens=len(thought))
    finder = ContentTokens(choice, vocabulary, skip_special=True)
    assert finder.take("a", follows_call=False) == range(3, 4)
    choice.tokens += second[1:] + call + last
    assert finder.take("é", follows_call=False) == range(4, 6)
    assert finder.take("a", follows_call=True) == range(len(choice.tokens) - 1, len(choice.tokens))
