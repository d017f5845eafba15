"""The protocol only grows, and the guard that says so sees each kind of break."""

import shutil

import pytest

from proto.contract import BASELINE, PROTOS, broken, promises

SAMPLE = """syntax = "proto3";
package shop.v1;
service Shop {
  rpc Buy(Order) returns (Receipt);
  rpc Watch(stream Receipt) returns (stream Order);
}
message Order {
  enum Size { SMALL = 0; LARGE = 1; }
  message Item { string name = 1; }
  int64 item_count = 1;
  repeated int32 codes = 2;
  optional double tip = 3;
  oneof payment { string card = 4; bytes coupon = 5; }
  Size size = 6;
  Item item = 7;
  map<string, int32> extras = 8;
}
message Receipt {}
message Unused {}
"""

# The text, what replaces it, and what the report must name.
BREAKS = {
    "field removed": ("int64 item_count = 1;", "", "Order.item_count"),
    "field removed and reserved": ("int64 item_count = 1;", "reserved 1;", "Order.item_count"),
    "field renumbered": ("item_count = 1", "item_count = 9", "Order.item_count"),
    "field renamed": ("item_count", "count", "Order.item_count"),
    "JSON name": ("item_count = 1", 'item_count = 1 [json_name = "n"]', "Order.item_count"),
    "scalar type": ("int64 item_count", "sint64 item_count", "Order.item_count"),
    "message type": ("Item item", "Receipt item", "Order.item "),
    "made repeated": ("int64 item_count", "repeated int64 item_count", "Order.item_count"),
    "made single": ("repeated int32", "int32", "Order.codes"),
    "unpacked": ("codes = 2", "codes = 2 [packed = false]", "Order.codes"),
    "presence lost": ("optional double", "double", "Order.tip"),
    "presence gained": ("int64 item_count", "optional int64 item_count", "Order.item_count"),
    "out of a oneof": ("bytes coupon = 5; }", "} bytes coupon = 5;", "Order.coupon"),
    "into a oneof": ("}\n  Size size = 6;", "Size size = 6; }", "Order.size"),
    "map value": ("map<string, int32>", "map<string, string>", "ExtrasEntry.value"),
    "nested field": ("string name", "bytes name", "Order.Item.name"),
    "enum value removed": ("LARGE = 1;", "", "Size.LARGE"),
    "enum value renumbered": ("LARGE = 1", "LARGE = 2", "Size.LARGE"),
    "enum value renamed": ("LARGE", "BIG", "Size.LARGE"),
    "message removed": ("message Unused {}", "", "shop.v1.Unused"),
    "method removed": ("rpc Buy(Order) returns (Receipt);", "", "Shop/Buy"),
    "request type": ("Buy(Order)", "Buy(Unused)", "Shop/Buy"),
    "response type": ("returns (Receipt)", "returns (Unused)", "Shop/Buy"),
    "request stream": ("(stream Receipt)", "(Receipt)", "Shop/Watch"),
    "response stream": ("returns (Receipt)", "returns (stream Receipt)", "Shop/Buy"),
    "service renamed": ("service Shop", "service Store", "Shop/Buy"),
    "package renamed": ("shop.v1", "shop.v2", "package shop.v1"),
}


def contract_of(text, folder, name="shop.proto"):
    (folder / name).write_text(text)
    return promises(folder)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return contract_of(SAMPLE, tmp_path_factory.mktemp("sample"))


def test_the_protocol_keeps_every_promise():
    lost = broken(BASELINE.read_text().splitlines(), promises(PROTOS))
    assert not lost, "\n".join(["released clients rely on these:", *lost])


def test_the_baseline_notices_a_change_to_the_real_protocol(tmp_path):
    shutil.copytree(PROTOS / "fanfold", tmp_path / "fanfold")
    rounds = tmp_path / "fanfold/v1/rounds.proto"
    rounds.write_text(rounds.read_text().replace("int32 root =", "sint32 root ="))
    assert broken(BASELINE.read_text().splitlines(), promises(tmp_path)) == [
        "field fanfold.v1.Contribution.root = 6: int32"
    ]


@pytest.mark.parametrize("kind", BREAKS)
def test_a_break_is_named(sample, tmp_path, kind):
    old, new, named = BREAKS[kind]
    lost = broken(sample, contract_of(SAMPLE.replace(old, new), tmp_path))
    assert any(named in line for line in lost), lost


def test_a_moved_file_is_named(sample, tmp_path):
    lost = broken(sample, contract_of(SAMPLE, tmp_path, "store.proto"))
    assert "message shop.v1.Order in shop.proto" in lost


def test_additions_and_rearrangements_are_allowed(sample, tmp_path):
    (tmp_path / "more.proto").write_text('syntax = "proto3"; package shop.v1; message More {}')
    text = SAMPLE + "service Returns { rpc Refund(Receipt) returns (Added); } message Added {}"
    for old, new in [
        ("service Shop {", "// A comment.\nservice Shop { rpc Ask(Order) returns (Order);"),
        ("LARGE = 1;", "HUGE = 2; LARGE = 1;"),
        ("int64 item_count", "oneof first { bool a = 20; } optional bool b = 21; int64 item_count"),
        ("string card = 4; bytes coupon = 5;", "bytes coupon = 5; bool c = 22; string card = 4;"),
        ("tip = 3", "tip = 3 [deprecated = true]"),
    ]:
        assert old in text
        text = text.replace(old, new)
    grown = contract_of(text, tmp_path)
    assert broken(sample, grown) == [] and len(grown) > len(sample)
