"""Log probabilities in the three shapes that clients read."""

from collections.abc import Sequence
from dataclasses import dataclass

from fourstroke.gateway.inputs.prompts.vocabulary import PromptVocabulary
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.v1.request_pb2 import Score

_FLOOR = -9999.0  # JSON cannot write minus infinity


@dataclass(frozen=True)
class ScoreWriter:
    vocabulary: PromptVocabulary
    as_ids: bool = False

    def for_chat(self, tokens: Sequence[int], scores: Sequence[Score]) -> list[Json]:
        return [
            self._entry(token, score.logprob)
            | {"top_logprobs": list(map(self._entry, score.top_tokens, score.top_logprobs))}
            for token, score in zip(tokens, scores, strict=True)
        ]

    def for_completion(
        self, tokens: Sequence[int], scores: Sequence[Score | None], alternatives: int, offsets: list[int]
    ) -> Json:
        return {
            "tokens": [self._spell(token) for token in tokens],
            "token_logprobs": [score and max(score.logprob, _FLOOR) for score in scores],
            "top_logprobs": [
                score and {self._spell(t): p for t, p, _ in _ranked(token, score, alternatives)}
                for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def for_prompt(self, prompt: Sequence[int], scores: Sequence[Score], count: int) -> list[Json | None]:
        """vLLM's `prompt_logprobs`. Nothing precedes the first token, so it has no score."""
        entries = [
            {
                str(candidate): {"logprob": logprob, "rank": rank, "decoded_token": self._spell(candidate)}
                for candidate, logprob, rank in _ranked(token, score, count)
            }
            for token, score in zip(prompt[1:], scores, strict=True)
        ]
        return [None, *entries]

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self.vocabulary.token_bytes(token))
        return {"token": self._spell(token), "logprob": max(logprob, _FLOOR), "bytes": data}

    def _spell(self, token: int) -> str:
        """Part of a character is spelled as OpenAI does it, since U+FFFD would merge distinct tokens."""
        if self.as_ids:
            return f"token_id:{token}"
        data = self.vocabulary.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _ranked(token: int, score: Score, count: int) -> list[tuple[int, float, int]]:
    """The token that stands here, then the other likeliest ones, each with its logprob and rank."""
    others = zip(score.top_tokens, score.top_logprobs, range(1, count + 1), strict=False)
    found = [(token, score.logprob, score.rank), *(other for other in others if other[0] != token)]
    return [(candidate, max(logprob, _FLOOR), rank) for candidate, logprob, rank in found]
