"""One page of the items that a stored response was written from."""

from typing import Literal

from pydantic import BaseModel, Field

from fourstroke.gateway.api.responses.ids import item_id
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.response_store import History


class PageQuery(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def list_input(history: History, query: PageQuery) -> Json:
    *earlier, last = history.turns
    items = [*(item for turn in earlier for run in turn for item in run), *last.inputs]
    # Release 0.1.0 stored no ids, and a client may give two items the same one.
    by_id: dict[str, Json] = {}
    for place, item in enumerate(items):
        name = item.get("id")
        if not name or name in by_id:
            name = f"{item_id(item['type'], history.response_id, 'input', place)}x"
        by_id[name] = item | {"id": name}
    ids = list(by_id) if query.order == "asc" else list(by_id)[::-1]
    if query.after is not None:
        if query.after not in by_id:
            raise ApiError(f"The input has no item with id {quote(query.after)}.", "after")
        ids = ids[ids.index(query.after) + 1 :]
    page = ids[: query.limit]
    return {
        "object": "list",
        "data": [by_id[name] for name in page],
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
        "has_more": len(ids) > len(page),
    }
