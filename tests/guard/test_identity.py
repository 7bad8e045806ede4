import hashlib

import pytest

from kvcanary import identity


def test_it_follows_its_documented_encoding_in_every_process():
    def item(tag, content):
        return tag + len(content).to_bytes(8, "little") + content

    adapter = item(b"t", item(b"s", b"adapter") + item(b"t", item(b"s", b"x") + item(b"i", b"-1f")))
    salt = item(b"t", item(b"s", b"salt") + item(b"b", b"\0"))
    expected = int.from_bytes(hashlib.blake2b(adapter + salt, digest_size=8).digest(), "little", signed=True)
    assert identity(salt=b"\0", adapter=("x", -31)) == expected
    assert identity() == 0


def test_fields_types_and_boundaries_all_matter():
    values = [
        "",
        "1",
        b"1",
        1,
        0,
        (),
        (1,),
        ((1,),),
        ("a", "b"),
        ("ab",),
        ("ab", ""),
        (None,),
        2**64,
        "\ud800",
    ]
    identities = [identity(**{field: value}) for field in ("adapter", "salt", "weights") for value in values]
    assert len({0, *identities}) == len(identities) + 1
    assert all(-(2**63) <= value < 2**63 for value in identities)


@pytest.mark.parametrize("value", [1.5, {"a"}, ("x", object())])
def test_a_value_with_no_stable_encoding_is_refused(value):
    with pytest.raises(TypeError, match="salt: expected str, bytes, int"):
        identity(salt=value)
