"""The flags of `fourstroke bench`."""

import contextlib
from dataclasses import dataclass

from fourstroke.cli.bench.workloads import STANDARD, TURNS, AnyWorkload, BenchWorkload, Conversations
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import flag_name, http_url, integer, keys, option, positive_number, several

SCALES = 0.001, 16


def _scale(text: str) -> float:
    with contextlib.suppress(ValueError):
        if SCALES[0] <= float(text) <= SCALES[1]:
            return float(text)
    raise ValueError(f"expected a number from {SCALES[0]} to {SCALES[1]}")


@dataclass(frozen=True)
class BenchSettings:
    url: str = option("http://127.0.0.1:8000/v1", http_url, "any OpenAI-compatible server")
    api_key: tuple[str, ...] = option((), keys, "the server's API key", secret=True)
    model_name: str | None = option(None, str, "the model to ask for; the first one listed if absent")
    workload: tuple[str, ...] = option(
        (),
        several,
        f"any of {', '.join(STANDARD)}, conversations; "
        "all but the last if absent, unless other flags describe your own",
    )
    num_conversations: int | None = option(None, integer(1), "conversations: how many there are (8)")
    num_turns: int | None = option(None, integer(1, TURNS), f"conversations: stop after this many ({TURNS})")
    scale: float | None = option(None, _scale, "conversations: times 64K tokens in and 400 out (1)")
    input_len: int | None = option(None, integer(1), "your own workload: tokens in each prompt (128)")
    prefix_len: int | None = option(None, integer(0), "your own workload: shared tokens before them (0)")
    output_len: int | None = option(None, integer(1), "your own workload: tokens in each answer (128)")
    num_prompts: int | None = option(None, integer(1), "your own workload: number of requests (16)")
    request_rate: float | None = option(
        None, positive_number, "your own workload: Poisson arrivals per second (all at once)"
    )
    max_concurrency: int | None = option(
        None, integer(1), "your own workload, or conversations: most open requests (no limit)"
    )
    max_token_id: int = option(30000, integer(1), "highest id in the random prompts")
    seed: int | None = option(None, integer(0), "of the prompts; new each time if absent, to miss the cache")
    timeout: float = option(600.0, positive_number, "seconds that one workload may take")
    output_json: str | None = option(None, str, "also write the results to this file; - prints only them")

    @property
    def token_ids(self) -> range:
        """The lowest ids are left out: many vocabularies keep their control tokens there."""
        return range(self.max_token_id // 30, self.max_token_id + 1)

    def workloads(self) -> list[AnyWorkload]:
        count = self.num_conversations or Conversations.conversations
        conversations = Conversations(
            conversations=count, concurrency=self.max_concurrency or count, turns=self.num_turns or TURNS
        )
        named: dict[str, AnyWorkload] = {
            **STANDARD,
            conversations.name: conversations.scaled(self.scale or 1),
        }
        if unknown := [name for name in self.workload if name not in named]:
            raise StartupError(f"There is no workload {unknown[0]!r}; choose from {', '.join(named)}.")
        for name in ("num_conversations", "num_turns", "scale"):
            if getattr(self, name) is not None and conversations.name not in self.workload:
                raise StartupError(f"{flag_name(name)} needs --workload {conversations.name}.")
        own = ("input_len", "prefix_len", "output_len", "num_prompts", "request_rate", "max_concurrency")
        given = [name for name in own if getattr(self, name) is not None]
        if not given or (given == ["max_concurrency"] and set(self.workload) == {conversations.name}):
            return [named[name] for name in dict.fromkeys(self.workload or STANDARD)]
        if self.workload:
            raise StartupError(
                f"{flag_name(given[0])} describes a workload of your own: leave out --workload."
            )
        requests = self.num_prompts or 16
        return [
            BenchWorkload(
                "custom",
                concurrency=self.max_concurrency or requests,
                requests=requests,
                own_tokens=self.input_len or 128,
                output_tokens=self.output_len or 128,
                shared_tokens=self.prefix_len or 0,
                request_rate=self.request_rate,
            )
        ]
