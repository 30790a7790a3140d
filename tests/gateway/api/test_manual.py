"""The manual names every route, field and limit that the gateway has."""

import dataclasses
import re
from pathlib import Path

from fourstroke.common.settings import flag_name
from fourstroke.gateway.app import FORMATS
from fourstroke.gateway.settings import GatewaySettings

MANUAL = "".join(
    (Path(__file__).parents[3] / "docs" / name).read_text("utf-8") for name in ("api.md", "tools.md")
)


def test_every_route_field_and_limit_is_documented():
    paths = {route.path_format for routes in FORMATS for route in routes.routes}
    fields = {
        f.alias or name for routes in FORMATS for s in routes.shapes for name, f in s.model_fields.items()
    }
    limits = {flag_name(f.name) for f in dataclasses.fields(GatewaySettings) if f.name.startswith("max_")}
    assert paths | fields | limits <= set(re.findall(r"[` ]([\w/{}-]+)(?=`)", MANUAL))
