"""What agents and SDKs send: the model-labelled cases of tests/cases/clients.json."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from tests.api.conftest import serving
from tests.support.chat_models import write_chat_model

CASES = json.loads((Path(__file__).parents[1] / "cases/clients.json").read_text("utf-8"))["cases"]


def each(value):
    return value if isinstance(value, list) else [value]


CHECKS = {
    # As JSON, because Python holds 1, 1.0 and True equal.
    "equals": lambda found, wanted: json.dumps(found, sort_keys=True) == json.dumps(wanted, sort_keys=True),
    "contains": lambda found, wanted: all(part in found for part in each(wanted)),
    "lacks": lambda found, wanted: all(part not in (found or "") for part in each(wanted)),
    "matches": lambda found, wanted: re.search(wanted, found, re.S),
    "count": lambda found, wanted: found.count(wanted[0]) == wanted[1],
    "at_least": lambda found, wanted: found >= wanted,
    "at_most": lambda found, wanted: found <= wanted,
}


def look_up(value, path):
    if not path:
        return value
    step, _, rest = path.partition(".")
    if step == "#":
        return len(value or ())
    if step == "*":
        return [look_up(item, rest) for item in value]
    if isinstance(value, str):
        value = json.loads(value)
    with contextlib.suppress(LookupError):
        return look_up(value[int(step)] if isinstance(value, list) else (value or {})[step], rest)
    return None


def filled(body, reply):
    return json.loads(
        re.sub(r'"\$\{(.+?)\}"', lambda hole: json.dumps(look_up(reply, hole[1])), json.dumps(body))
    )


def check(client, case):
    body, expect = case["body"], dict(case["expect"])
    if before := case.get("before"):
        body = filled(body, client.ask(before["path"], **before["body"]))
    response = client.post(case["path"], json=body)
    assert response.status_code == expect.pop("status"), response.text
    reply = response.json()
    if "tokens" in reply:
        reply |= client.ask("/detokenize", tokens=reply["tokens"])
    for name, wishes in expect.items():
        for path, wanted in wishes.items():
            found = look_up(reply, path)
            assert CHECKS[name](found, wanted), f"{path} is {found!r}, against {name} {wanted!r}"


def is_long(case):
    """Each token is costly in a published vocabulary."""
    return "before" in case or case["body"].get("max_tokens", 0) > 1000


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case["name"], marks=[pytest.mark.slow] * is_long(case))
        for case in CASES
        if case["model"] == "glm-5.2"
    ],
)
def test_glm(glm, case):
    check(glm, case)


@pytest.mark.slow
@pytest.mark.parametrize("model", sorted({case["model"] for case in CASES} - {"glm-5.2"}))
def test_relative(model, tmp_path, subtests):
    with serving(write_chat_model(tmp_path, model)) as client:
        for case in CASES:
            if case["model"] == model:
                with subtests.test(case["name"]):
                    check(client, case)
