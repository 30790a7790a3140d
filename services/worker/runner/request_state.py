"""What the host knows of a running request."""

from fourstroke.common.tokens import unpack_ids
from fourstroke.v1.worker_pb2 import Arrival


class RequestState:
    def __init__(self, arrival: Arrival, context: int) -> None:
        self.request = arrival.request
        self.tokens = unpack_ids(self.request.prompt)  # and then the output that has reached the host
        prompt_length = len(self.tokens)
        self.tokens += unpack_ids(arrival.output)
        self.blocks = len(arrival.blocks)
        # Rows that have been planned. Drafts count until their step has been retired.
        self.computed = arrival.computed_tokens
        self.limit = (
            min(prompt_length + self.request.max_tokens, context) - 2
        )  # the last position to sample at
        self.decoding = False  # whether a step that samples for it has been planned
        self.proposed = 0  # drafts that its last such step was asked for
        self.drafts: list[int] = []  # those that have reached the host
        # The prompt rows whose logits are still to be scored: row p scores token p + 1.
        scoring = self.request.HasField("prompt_logprobs")
        self.unscored = range(arrival.scored_tokens, prompt_length - 1) if scoring else range(0)
        self.routed: int | None = None  # the position from which it is still owed its chosen experts
        if self.request.HasField("routed_experts_start"):
            self.routed = max(self.request.routed_experts_start, arrival.routed_tokens)
