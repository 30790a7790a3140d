"""One request as a gateway reads it. Stretches of its log may repeat; its deltas never do."""

import logging

from fourstroke.common.rpc.link import Outbox
from fourstroke.detok.detokenizer import IncrementalDetokenizer
from fourstroke.detok.vocabulary import OutputVocabulary
from fourstroke.v1 import detok_pb2
from fourstroke.v1.detok_pb2 import DecodeResponse
from fourstroke.v1.request_pb2 import FINISH_ERROR, Progress

log = logging.getLogger(__name__)


class Reading:
    def __init__(
        self, vocabulary: OutputVocabulary, order: detok_pb2.Reading, gateway: Outbox[DecodeResponse]
    ) -> None:
        self.id = order.id
        self.gateway = gateway
        self.finished = False
        self._vocabulary = vocabulary
        self._order = order
        self._decoder: IncrementalDetokenizer | None = None
        self._seen = 0

    def feed(self, progress: Progress) -> None:
        # A stretch past a gap was meant for an earlier reading; the whole log follows it.
        if self.finished or progress.offset > self._seen:
            return
        try:
            self._decode(progress)
        except Exception as error:  # one request's fault must not end the others
            log.error("Cannot decode request %s: %s", self.id, type(error).__name__)
            failure = Progress(
                id=self.id, finish=FINISH_ERROR, error="The server failed to decode its output."
            )
            self.gateway.next.deltas.add(progress=failure)
            self.finished = True

    def _decode(self, progress: Progress) -> None:
        if self._decoder is None:
            self._decoder = IncrementalDetokenizer(self._vocabulary, self._order.decoding)
        end = progress.offset + len(progress.tokens)
        if self._seen < (known := min(self._order.delivered_tokens, end)):
            self._decoder.feed(
                Progress(tokens=progress.tokens[self._seen - progress.offset : known - progress.offset])
            )
            self._seen = known
        if self._seen >= end and not progress.finish:
            return
        if repeated := self._seen - progress.offset:
            progress = Progress(
                id=self.id,
                tokens=progress.tokens[repeated:],
                scores=progress.scores[repeated:],
                routed_experts=progress.routed_experts,
                finish=progress.finish,
                error=progress.error,
                offset=self._seen,
            )
        self._seen = end
        delta = self._decoder.feed(progress)
        self.gateway.next.deltas.append(delta)
        self.finished = bool(delta.progress.finish)
