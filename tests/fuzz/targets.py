"""Each target by its name."""

from functools import partial

from fourstroke.common.formats import BY_PARSER_NAME
from tests.fuzz.bodies import SHAPES, check_body
from tests.fuzz.outputs import check_output
from tests.fuzz.schemas import check_schema
from tests.gateway.toy import Front
from tests.support.chat_files import write_chat_files
from tests.support.chat_models import TEMPLATES
from tests.support.published import LOCAL_COPY

_PLAIN = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>"


def make_target(name, folder):
    if name in ("outputs", "schemas"):
        return check_output if name == "outputs" else check_schema
    write_chat_files(folder)
    templates = [None, _PLAIN, BY_PARSER_NAME["deepseek_v32"].template]
    templates += map(str, [*LOCAL_COPY.glob("*.jinja"), *sorted(TEMPLATES.glob("*.jinja"))])
    fronts = [Front(folder, chat_template=template) for template in templates]
    return partial(check_body, fronts, [path for path in SHAPES if name in path])
