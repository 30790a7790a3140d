"""GLM-5.2's published tokenizer, template and configs, from a folder beside the project or from the Hub."""

from functools import cache
from pathlib import Path

import pytest

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import ModelSettings

LOCAL_COPY = Path(__file__).parents[3] / "shared/glm-5.2"
MODEL, REVISION = "zai-org/GLM-5.2", "b4734de4facf877f85769a911abafc5283eab3d9"


def glm_folder() -> Path:
    """Skips the test if neither place has the files."""
    if (LOCAL_COPY / "tokenizer.json").exists():
        return LOCAL_COPY
    if isinstance(fetched := _fetch(), StartupError):
        pytest.skip(f"GLM-5.2's tokenizer and template are not in {LOCAL_COPY}. {fetched}")
    return fetched


@cache
def _fetch() -> Path | StartupError:
    """A failure is kept too, so that only one test waits for it."""
    try:
        return Checkpoint.open(ModelSettings(model=MODEL, revision=REVISION)).require("tokenizer.json").parent
    except StartupError as error:
        return error
