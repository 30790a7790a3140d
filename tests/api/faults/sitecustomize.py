"""Faults for a server under test. Python loads this file in every process that has its folder on the path.

Each fault waits for a marker in a request, so other requests run the product's code unchanged.
"""

import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path


def _wrap(owner, name, before):
    original = getattr(owner, name)

    def wrapped(*arguments):
        before(*arguments)
        return original(*arguments)

    setattr(owner, name, wrapped)


def _break_parsing(module):
    def before(decoder, _progress):
        if "fault in parsing" in decoder._decoding.stop and decoder._tokens >= 3:
            raise RuntimeError("injected")

    _wrap(module.IncrementalDetokenizer, "feed", before)


def _break_sampling(module):
    def before(penalties, _token):
        if penalties._presence == -0.8125 and penalties._counts.total() >= 3:
            raise RuntimeError("injected")

    _wrap(module.Penalties, "advance", before)


def _break_grammars(module):
    def derail(matcher, tokens):
        if 7 in matcher._end_tokens and tokens:
            matcher._state.consume_token(matcher._end)  # llguidance fails on an end that comes too soon
            matcher._taken.append(matcher._end)  # and again when the matcher is made anew

    def stall(_grammars, grammar):
        gate = Path(grammar.partition("gate:")[2].partition(":")[0])
        if gate.name:
            gate.touch()
            while gate.exists():
                time.sleep(0.01)

    _wrap(module.Matcher, "advance", derail)
    _wrap(module.Grammars, "_compile", stall)


class _Injector:
    faults = {  # noqa: RUF012
        "fourstroke.detok.detokenizer": _break_parsing,
        "fourstroke.worker.runner.logits_processors.penalties": _break_sampling,
        "fourstroke.worker.runner.logits_processors.grammars": _break_grammars,
    }

    def find_spec(self, name, path, target=None):
        if name not in self.faults:
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), self.faults[name](module))
        return spec


sys.meta_path.insert(0, _Injector())
