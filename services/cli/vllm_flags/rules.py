"""What becomes of each spelling in the table."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from fourstroke.cli.vllm_flags.table import TOPICS, Topic
from fourstroke.common.errors import StartupError


class FlagRule(NamedTuple):
    topic: Topic
    is_refused: bool = False  # whatever its value
    takes: Literal["nothing", "one", "several"] = "nothing"
    harmless: tuple[str, ...] = ()  # the values that are ignored; empty for all

    def refusal(self, given: str) -> StartupError:
        return StartupError(f"{given} is not supported: {self.topic.reason}. {self.topic.instead}.")


def _rules(topic: Topic) -> Iterator[tuple[str, FlagRule]]:
    for names, refuses_on, refuses_off in (
        (topic.either, False, False),
        (topic.only_on, False, True),
        (topic.only_off, True, False),
    ):
        for name in names.split():
            yield f"--{name}", FlagRule(topic, refuses_on)
            yield f"--no-{name}", FlagRule(topic, refuses_off)
    for name in topic.any_value.split():
        yield f"--{name.rstrip('.')}", FlagRule(topic, takes="several" if name.endswith("...") else "one")
    for name, values in (entry.split("=") for entry in topic.only_values.split()):
        yield f"--{name}", FlagRule(topic, takes="one", harmless=tuple(values.split(",")))
    for name in topic.refused.split():
        yield f"--{name}", FlagRule(topic, is_refused=True)


RULES = {flag: rule for topic in TOPICS for flag, rule in _rules(topic)}
