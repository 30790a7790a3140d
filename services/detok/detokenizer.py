"""One request's token log, turned into the deltas of a message.

Each token goes through every stage on its own. So what has been sent after n tokens depends on those tokens
alone, however they were grouped, and a log can be decoded again after a crash.
"""

import codecs
from itertools import groupby
from operator import itemgetter

from fourstroke.detok.parser import OutputParser, Part
from fourstroke.detok.repetition import RepetitionFinder
from fourstroke.detok.stops import StopFinder
from fourstroke.detok.vocabulary import OutputVocabulary
from fourstroke.v1.detok_pb2 import Decoding, Delta, Piece
from fourstroke.v1.request_pb2 import (
    FINISH_END_TOKEN,
    FINISH_LENGTH,
    FINISH_REPETITION,
    FINISH_STOP_STRING,
    Progress,
)


class IncrementalDetokenizer:
    def __init__(self, vocabulary: OutputVocabulary, decoding: Decoding) -> None:
        self._vocabulary = vocabulary
        self._decoding = decoding
        self._skipped = frozenset() if decoding.keep_special_tokens else vocabulary.special
        self._begun = False
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = OutputParser(decoding)
        if shown := [token for tag, token in vocabulary.special_tags.items() if tag in self._parser.tags]:
            self._skipped = self._skipped.difference(shown)
        self._stops = StopFinder(decoding.stop, decoding.include_stop_string)
        watched = decoding.HasField("repetition_detection")
        self._repetition = RepetitionFinder(decoding.repetition_detection) if watched else None
        self._tokens = 0
        self._reasoning_tokens = 0
        self._calls = 0
        for token in decoding.context:
            self._spell(token)

    def feed(self, progress: Progress) -> Delta:
        """Decode the next stretch of the log. Nothing may follow a delta that has a finish."""
        delta = Delta(progress=progress)
        if self._repetition:
            progress = delta.progress
            self._cut_at_loop(progress, self._repetition)
        parts: list[Part] = []
        hides_last = progress.finish == FINISH_END_TOKEN and not self._decoding.include_stop_string
        spelled = progress.tokens[:-1] if hides_last else progress.tokens
        for count, token in enumerate(spelled, 1):
            self._tokens += 1
            if self._admit(self._parser.feed(self._spell(token)), parts, delta):
                del delta.progress.tokens[count:], delta.progress.scores[count:]
                self._end_early(delta)
                break
        else:
            if progress.finish:
                self._flush(parts, delta)
        for kind, group in groupby(parts, itemgetter(0)):
            if kind == "call_end":
                delta.pieces.add(call_end=True)
            elif text := "".join(text for _kind, text in group):
                delta.pieces.append(Piece(**{kind: text}))  # type: ignore[arg-type]
        return delta

    def _cut_at_loop(self, progress: Progress, finder: RepetitionFinder) -> None:
        """As in vLLM, an output that ends with this very token keeps its own reason."""
        ends = progress.finish in (FINISH_END_TOKEN, FINISH_LENGTH)
        for count, token in enumerate(progress.tokens[:-1] if ends else progress.tokens, 1):
            if finder.feed(token) and self._tokens + count >= self._decoding.min_tokens:
                del progress.tokens[count:], progress.scores[count:]
                progress.finish, progress.error = FINISH_REPETITION, ""
                return

    def _spell(self, token: int) -> str:
        if token in self._skipped or not (spelling := self._vocabulary.inner[token]):
            return ""
        if not self._begun:
            spelling, self._begun = self._vocabulary.first[token], True
        return self._utf8.decode(spelling)

    def _admit(self, parsed: list[Part], parts: list[Part], delta: Delta) -> bool:
        """Move what may be sent from `parsed` to `parts`. True if the message ends here."""
        for kind, text in parsed:
            if kind == "reasoning":  # which starts the output, so every token up to here is part of it
                delta.reasoning_tokens += self._tokens - self._reasoning_tokens
                self._reasoning_tokens = self._tokens
            elif kind == "content":
                text, delta.stop_string = self._stops.feed(text, self._tokens > self._decoding.min_tokens)
            elif kind == "call_name":
                parts.append(("content", self._stops.release()))
                self._calls += 1
                if self._decoding.single_call and self._calls > 1:
                    return True
            parts.append((kind, text))
            if delta.stop_string:
                return True
        return False

    def _flush(self, parts: list[Part], delta: Delta) -> None:
        finish = delta.progress.finish
        parsed = self._parser.feed(self._utf8.decode(b"", final=True))
        parsed += self._parser.finish(cut=finish != FINISH_END_TOKEN)
        if not self._admit(parsed, parts, delta):
            parts.append(("content", self._stops.release()))
        elif finish in (FINISH_END_TOKEN, FINISH_LENGTH, FINISH_REPETITION):
            self._end_early(delta)

    @staticmethod
    def _end_early(delta: Delta) -> None:
        delta.progress.finish = FINISH_STOP_STRING if delta.stop_string else FINISH_END_TOKEN
        delta.progress.ClearField("error")
