"""The manual names every route, field and limit that the gateway has."""

import dataclasses
import re
from pathlib import Path

from fourstroke.common.settings import flag_name
from fourstroke.gateway.app import FORMATS
from fourstroke.gateway.settings import GatewaySettings

DOCS = Path(__file__).parents[3] / "docs"


def names_in(text):
    return set(re.findall(r"[` ]([\w/{}-]+)(?=`)", text))


def test_every_route_and_field_is_documented():
    paths = {route.path_format for routes in FORMATS for route in routes.routes}
    fields = {
        f.alias or name for routes in FORMATS for s in routes.shapes for name, f in s.model_fields.items()
    }
    manual = "".join((DOCS / name).read_text("utf-8") for name in ("api.md", "tools.md"))
    assert paths | fields <= names_in(manual)


def test_every_limit_is_in_the_table_that_the_api_page_links_to():
    limits = {flag_name(f.name) for f in dataclasses.fields(GatewaySettings) if f.name.startswith("max_")}
    page = (DOCS / "configuration.md").read_text("utf-8")
    section = page.partition("### Request limits")[2].partition("\n#")[0]
    assert limits <= names_in(section)
