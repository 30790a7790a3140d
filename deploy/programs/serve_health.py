#!/usr/bin/env python3
"""serve-health [PID]: whether the `fourstroke serve` on the command line of process 1, or of PID, is ready.

Docker does not show a health check the container's flags, and those may move the port or turn on TLS.
"""

import os
import sys

import psutil

from fourstroke.cli.main import read_settings
from fourstroke.cli.serve.probes import gateway_is_ready

words = psutil.Process(int(sys.argv[1]) if sys.argv[1:] else 1).cmdline()
if "serve" not in words:
    sys.exit("This container does not run `fourstroke serve`.")
settings = read_settings(words[words.index("serve") :], dict(os.environ)).settings
# A headless node has no gateway, and exits if its ranks fail.
if not settings.headless and not gateway_is_ready(settings):
    sys.exit("The server is not ready. GET /ready says why.")
