import pytest

from tests.gateway.toy import Front
from tests.support.chat_files import write_chat_files


@pytest.fixture(scope="package")
def front(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    write_chat_files(folder)
    return Front(folder)
