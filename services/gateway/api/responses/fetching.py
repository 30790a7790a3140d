"""Loads the stored responses that a request continues, and the items that it refers to."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from fourstroke.gateway.api.responses.body import InputTokensBody
from fourstroke.gateway.api.responses.ids import is_output, response_of
from fourstroke.gateway.api.responses.input import ResponsesInput, is_reference
from fourstroke.gateway.api.responses.items import Item, ReferenceItem
from fourstroke.gateway.memory import workspace
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json, dump_json
from fourstroke.gateway.response_store import ResponseStore
from fourstroke.gateway.response_store.allowance import LoadAllowance
from fourstroke.gateway.response_store.turns import TurnRecord, read_turns
from fourstroke.gateway.settings import GatewaySettings

_FEW_ITEMS = 256  # that are looked through on the event loop


@dataclass(slots=True)
class _Lookup:
    """What a request wants of one response."""

    with_inputs: bool = False
    needed: str | None = None  # an item that it cannot do without; reasoning may be missing


@dataclass
class _References:
    uses: Counter[str] = field(default_factory=Counter)
    needed: list[str] = field(default_factory=list)
    lookups: dict[str, _Lookup] = field(default_factory=dict)  # by response, the latest first


async def fetch_input(
    store: ResponseStore, body: InputTokensBody, settings: GatewaySettings
) -> ResponsesInput:
    allowance, previous = LoadAllowance(settings), body.previous_response_id
    history = await store.history(previous, allowance) if previous else None
    if len(items := body.items) > _FEW_ITEMS:
        references = await asyncio.to_thread(_find_references, items)
    else:
        references = _find_references(items)
    found: dict[str, Json] = {}
    if records := await _load(store, references, allowance):
        async with workspace():
            found = await asyncio.to_thread(_pick, records, references, allowance, settings)
    if missing := [name for name in references.needed if name not in found]:
        raise _not_found(store, missing[0])
    return ResponsesInput(body, history, found)


def _find_references(items: Sequence[Item]) -> _References:
    references = _References()
    for item in filter(is_reference, reversed(items)):
        references.uses[item.id] += 1
        if is_needed := isinstance(item, ReferenceItem):
            references.needed.append(item.id)
        if response_id := response_of(item.id):
            lookup = references.lookups.setdefault(response_id, _Lookup())
            lookup.with_inputs |= not is_output(item.id)
            lookup.needed = lookup.needed or (item.id if is_needed else None)
    return references


async def _load(
    store: ResponseStore, references: _References, allowance: LoadAllowance
) -> dict[str, TurnRecord]:
    records, has_missed = {}, False
    for response_id, lookup in references.lookups.items():
        # Once one has expired, older reasoning has too, and is not worth a lookup each.
        if has_missed and not lookup.needed:
            continue
        if record := await store.turn(response_id, lookup.with_inputs, allowance):
            records[response_id] = record
        elif lookup.needed:
            raise _not_found(store, lookup.needed)
        else:
            has_missed = True
    return records


def _pick(
    records: dict[str, TurnRecord],
    references: _References,
    allowance: LoadAllowance,
    settings: GatewaySettings,
) -> dict[str, Json]:
    allowance.take_values(chain(*records.values()), "input")
    found: dict[str, Json] = {}
    for response_id, record in records.items():
        turn = read_turns(record)[-1]
        for stored in (*turn.inputs, *turn.outputs):
            if (name := stored.get("id", "")) in references.uses and response_of(name) == response_id:
                found[name] = stored
    size, limit = 0, settings.max_body_bytes
    for name, stored in found.items():
        text, uses = dump_json(stored), references.uses[name]
        if (size := size + len(text) * uses) > limit:
            problem = f"The items that input refers to exceed {limit} bytes (--max-body-bytes)."
            raise ApiError(problem, "input", status=413)
        if repeats := uses - 1:
            allowance.take_bytes(len(text) * repeats, 0, "input")
            allowance.take_values([text], "input", repeats)
    return found


def _not_found(store: ResponseStore, item: str) -> ApiError:
    problem = f"The item with id {quote(item)} was not found: {store.cause_of_absence}."
    return ApiError(f"{problem} Send it whole.", "input", status=404)
