"""A certificate that cannot be used stops the start, and says why."""

import pytest
import trustme

from fourstroke.common.errors import StartupError
from fourstroke.gateway.listener import check_certificate
from fourstroke.gateway.settings import GatewaySettings


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        (None, "key", "--ssl-keyfile needs --ssl-certfile"),
        ("absent", "key", "Cannot read absent"),
        ("certificate", None, "certificate does not hold the unencrypted key"),
        ("certificate", "other", "other does not hold the unencrypted key"),
        ("both", "-----BEGIN PRIVATE KEY-----", "The --ssl flags take the path of a PEM file, not its text"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, certificate, key, message):
    monkeypatch.chdir(tmp_path)
    ours, other = (trustme.CA().issue_cert("localhost") for _ in range(2))
    ours.cert_chain_pems[0].write_to_path("certificate")
    ours.private_key_pem.write_to_path("key")
    ours.private_key_and_cert_chain_pem.write_to_path("both")
    other.private_key_pem.write_to_path("other")
    check_certificate(GatewaySettings(ssl_certfile="both"))
    with pytest.raises(StartupError, match=message):
        check_certificate(GatewaySettings(ssl_certfile=certificate, ssl_keyfile=key))
