"""The keys file as operators write and save it."""

import hashlib
import random

import pytest

from fourstroke.common.errors import StartupError
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.gateway.tenants.keyring import Keyring
from fourstroke.gateway.tenants.keys_file import BadKeysFile, key_digest, read_keys

GOOD = f"""# The team's keys
[[keys]]
name = "café"
key = "SECRET-1"
tokens_per_minute = 2_000_000

[[keys]]
name = "café"
key_sha256 = "{hashlib.sha256(b"SECRET-2").hexdigest().upper()}"
weight = 2.5
admin = true

[[keys]]
name = "other"
key = " SECRET-3 "
"""


def test_keys_of_one_name_share_an_owner_and_limits_but_not_admin():
    first, second, third = (read_keys(GOOD.encode())[key_digest(b"SECRET-%d" % n)] for n in (1, 2, 3))
    assert first.owner == second.owner != third.owner
    assert [
        (each.name, each.tokens_per_minute, each.weight, each.admin) for each in (first, second, third)
    ] == [
        ("café", 2_000_000, 2.5, False),
        ("café", 2_000_000, 2.5, True),
        ("other", 0, 1, False),
    ]
    assert read_keys(b"keys = []") == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_or_a_mac_reads_the_same(encoding):
    saved = GOOD.replace("\n", "\r\n").replace("é", "e\u0301", 1).encode(encoding)
    assert read_keys(saved) == read_keys(GOOD.encode())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"SECRET-1"', "SECRET-1", "line 4: not TOML: invalid value"),
        ('"SECRET-1"', "“SECRET-1”", "line 4: not TOML"),
        ('"SECRET-1"', '""', "line 4: key must be"),
        ('"SECRET-1"', "12345", "line 4: key must be"),
        ('key = "SECRET-1"', 'SECRET-1 = "key"', "line 4: an unknown field"),
        ('key = "SECRET-1"', "", "line 2: give either key or key_sha256"),
        ("2_000_000", "0", "line 5: tokens_per_minute must be a whole number"),
        ("2_000_000", "true", "line 5: tokens_per_minute must be"),
        ("tokens_per_minute", "token_per_minute", "line 5: an unknown field"),
        ("weight = 2.5", "weight = nan", "line 10: weight must be"),
        ("weight = 2.5", "tokens_per_minute = 5", "line 10: an earlier key of this name has another tokens"),
        ("admin = true", 'admin = "false"', "line 11: admin must be true or false"),
        ('name = "other"', "", "line 13: this key has no name"),
        ('"other"', '"a\\nb"', "line 14: name must be"),
        ('"other"', '"SECRET-1"', "line 14: this name is also a key"),
        (" SECRET-3 ", "SECRET-2", "line 15: this key is listed twice"),
        ('key = " SECRET-3 "', f'key_sha256 = "{hashlib.sha256().hexdigest()}"', "line 15: .* an empty key"),
        ('[[keys]]\nname = "other"', "[SECRET-1]\n[SECRET-1]", "line 14: not TOML"),
        ('[[keys]]\nname = "other"', '[[key]]\nname = "other"', "line 13: only"),
        (GOOD, "", r"line 1: expected \[\[keys]] tables"),
        (GOOD, '\nkeys = [{name = "a"}]', "line 2: in entry 1, give either"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_without_its_keys(old, new, message, newline):
    with pytest.raises(BadKeysFile, match=message) as refusal:
        read_keys(GOOD.replace(old, new).replace("\n", newline).encode())
    assert "secret" not in str(refusal.value).lower()


def test_another_encoding_and_a_quota_without_redis_are_named():
    with pytest.raises(BadKeysFile, match="line 3: this is not UTF-8"):
        read_keys(GOOD.encode("cp1252"))
    with pytest.raises(BadKeysFile, match=r"line 5: .* need --redis-url"):
        read_keys(GOOD.encode(), can_count=False)


def test_a_damaged_file_is_read_or_refused():
    rng, refused = random.Random(0), 0
    for _ in range(2000):
        data, at = bytearray(GOOD.encode()), rng.randrange(len(GOOD))
        data[at : at + rng.randrange(9)] = rng.choice([b"", b"\n", b"[", b"=", b".", b'"', rng.randbytes(2)])
        try:
            assert read_keys(bytes(data))
        except BadKeysFile as error:
            refused += 1
            assert "secret" not in str(error).lower()
    assert 1000 < refused < 2000


def test_a_gateway_does_not_start_without_its_file(tmp_path):
    with pytest.raises(StartupError, match=r"Cannot read .*keys.toml \(--api-keys-file\): No such file"):
        Keyring(GatewaySettings(api_keys_file=str(tmp_path / "keys.toml")), has_redis=True)
