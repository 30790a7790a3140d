"""What `serve` prints once it is ready."""

import json
import logging
import shlex

from fourstroke.cli.serve.probes import reachable_host
from fourstroke.cli.serve.settings import ServeSettings
from fourstroke.common.checkpoint import DEMO_SOURCE

_DEMO = (
    f"the demo model: {DEMO_SOURCE}, rewritten to run through GLM-5.2's sparse\n"
    "latent attention and routed experts. It knows what a 135M model knows; it is not GLM-5.2"
)


def show_banner(settings: ServeSettings) -> None:
    host = reachable_host(settings)
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{settings.port}/v1"
    body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 100}
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key or settings.api_keys_file else ""
    if settings.log_format == "json":
        logging.getLogger(__name__).info("Ready at %s", url)
        return
    print(
        f"\nfourstroke is ready at {url}\nIt serves {settings.model or _DEMO}.\n\n"
        f"  curl {url}/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n\nCtrl-C stops it.\n",
        flush=True,
    )
