"""Runs a target on one seeded input after another, and goes on past failures."""

import random
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Findings:
    outcomes: Counter = field(default_factory=Counter)  # as the target names them
    failures: dict = field(default_factory=dict)  # the shortest report from each place that raised

    def __str__(self):
        return "\n\n".join(
            [f"{self.outcomes.total()} inputs: {dict(self.outcomes)}", *self.failures.values()]
        )


def fuzz(target, seed, inputs=0, seconds=0):
    """At least so many inputs, for at least so long. `target` takes a Random, and a list for its input."""
    findings, deadline, number = Findings(), time.monotonic() + seconds, 0
    while number < inputs or time.monotonic() < deadline:
        name, shown = f"{seed}-{number}", []
        try:
            findings.outcomes[target(random.Random(name), shown)] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            findings.outcomes["failed"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            place = type(error), *((frame.filename, frame.lineno) for frame in frames[-2:])
            trace = "".join(traceback.format_exception(error, limit=-3))
            report = f"Input {name}: {shown!r:.3000}\n{trace:.2000}"
            findings.failures[place] = min(report, findings.failures.get(place, report), key=len)
        number += 1
    return findings
