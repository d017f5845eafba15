// A lane's frame reader, on any bytes, cut into reads of any size.
//
// An input's first byte seeds the sizes of the reads and of the receivers' memory. The rest is what
// the peer sends. Three transfers are announced, the last only once a frame waits for it.

#include <algorithm>
#include <cstring>
#include <map>

#include "base/lanes/incoming.h"
#include "tests/fuzz/target.h"

namespace fanfold::fuzz {
namespace {

using lanes::FrameHeader;
using lanes::Pause;

constexpr uint64_t kLastTag = 3;
constexpr int64_t kTransferBytes[kLastTag + 1] = {0, 100, 1, 300};

class ScriptedStream final : public lanes::ByteStream {
 public:
  ScriptedStream(std::string_view bytes, Dice& dice) : unread_(bytes), dice_(dice) {}

  bool done() const { return unread_.empty(); }

  absl::StatusOr<size_t> Read(std::span<std::byte> out) override {
    Require(!out.empty(), "a read has room");
    const size_t most = std::min<size_t>(out.size(), dice_.Below(80));
    const size_t count = unread_.copy(reinterpret_cast<char*>(out.data()), most);
    unread_.remove_prefix(count);
    return count;
  }

  absl::StatusOr<size_t> Write(std::span<const std::span<const std::byte>>) override {
    return absl::InternalError("a reader writes nothing");
  }
  absl::StatusOr<bool> FlushWrites() override { return true; }

 private:
  std::string_view unread_;
  Dice& dice_;
};

// What a transfer should hold, from the rules in lanes.proto. -1 is a byte that has not come.
struct Expected {
  std::map<uint64_t, std::vector<int>> transfers;
  bool refused = false;
};

Expected Model(std::string_view bytes) {
  Expected expected;
  for (uint64_t tag = 1; tag <= kLastTag; ++tag)
    expected.transfers[tag].assign(kTransferBytes[tag], -1);
  FrameHeader header;
  while (bytes.copy(reinterpret_cast<char*>(&header), sizeof(header)) == sizeof(header)) {
    bytes.remove_prefix(sizeof(header));
    const auto [tag, offset, length, padding] = header;
    expected.refused = length > (16 << 20) || (length == 0 ? offset != 0 : tag == 0);
    if (expected.refused || (length > 0 && tag > kLastTag)) break;
    if (length == 0) continue;
    std::vector<int>& transfer = expected.transfers[tag];
    if (std::ranges::count(transfer, -1) > 0) {
      expected.refused =
          offset > transfer.size() || length > transfer.size() - offset ||
          std::count(&transfer[0] + offset, &transfer[0] + offset + length, -1) != length;
      if (expected.refused || bytes.size() < length) break;
      for (size_t i = 0; i < length; ++i) transfer[offset + i] = static_cast<uint8_t>(bytes[i]);
    }
    bytes.remove_prefix(std::min<size_t>(length, bytes.size()));
  }
  return expected;
}

bool RunLane(std::string_view input) {
  if (input.empty()) return false;
  Dice dice(static_cast<uint8_t>(input[0]) + 1, nullptr);
  input.remove_prefix(1);
  std::map<uint64_t, std::vector<std::byte>> memory;
  std::map<uint64_t, int64_t> arrived;
  lanes::Incoming incoming([](uint64_t /*tag*/) {});
  const auto announce = [&](uint64_t tag) {
    memory[tag].resize(kTransferBytes[tag]);
    const auto place = [&, tag](int64_t offset) {
      Require(offset >= arrived[tag] && offset < kTransferBytes[tag], "a place is still to fill");
      return std::span(memory[tag]).subspan(offset, 1 + dice.Below(kTransferBytes[tag] - offset));
    };
    const auto on_arrived = [&, tag](int64_t bytes) {
      Require(bytes > std::exchange(arrived[tag], bytes), "the count of arrived bytes rises");
    };
    Require(incoming.Open(tag, kTransferBytes[tag], {place, on_arrived, [](const auto&) {}}).ok(),
            "a rising tag opens");
  };
  for (uint64_t tag = 1; tag < kLastTag; ++tag) announce(tag);

  ScriptedStream stream(input, dice);
  lanes::FrameReader reader(incoming, {[](uint64_t) {}, [](int64_t) {}});
  absl::StatusOr<Pause> pause = Pause::kYield;
  while (pause.ok() && !(*pause == Pause::kSocket && stream.done())) {
    if (*pause == Pause::kOwner) {
      if (memory.contains(kLastTag)) break;
      announce(kLastTag);
    }
    pause = reader.ReadSome(stream);
  }

  const Expected expected = Model(input);
  Require(pause.ok() != expected.refused, "exactly the bad frames are refused", pause.status());
  Require(pause.ok() || absl::IsInvalidArgument(pause.status()), "a bad frame is INVALID_ARGUMENT");
  for (const auto& [tag, bytes] : expected.transfers) {
    const int64_t prefix = std::ranges::find(bytes, -1) - bytes.begin();
    Require(arrived[tag] == prefix, "the bytes that have arrived are reported", "tag ", tag);
    for (int64_t i = 0; i < prefix; ++i)
      Require(static_cast<int>(memory[tag][i]) == bytes[i], "each byte is in its place");
  }
  return pause.ok();
}

std::string Frame(const FrameHeader& header) {
  std::string frame(reinterpret_cast<const char*>(&header), sizeof(header));
  for (uint64_t i = 0; i < std::min<uint64_t>(header.length, 400); ++i)
    frame += static_cast<char>(header.offset + i + header.tag);
  return frame;
}

std::vector<std::string> LaneSeeds() {
  return {"a" + Frame({1, 0, 100}) + Frame({2, 0, 1}) + Frame({3, 0, 300}),
          "b" + Frame({3, 200, 100}) + Frame({}) + Frame({3, 0, 150}) + Frame({9, 0, 0}) +
              Frame({3, 150, 50}) + Frame({3, 0, 7})};
}

void MutateLane(std::string& input, std::string_view other, Dice& dice) {
  const int choice = dice.Below(8);
  if (choice == 0 || input.empty()) return dice.Scramble(input);
  if (choice == 1) return input.resize(1 + dice.Below(input.size()));
  if (choice == 2 && !other.empty()) return void(input.append(other.substr(1)));
  const auto number = [&] {
    return static_cast<uint64_t>(dice.OneIn(8) ? dice.Integer()
                                               : 25 * dice.Below(9) + dice.OneIn(6));
  };
  input.insert(dice.OneIn(2) ? 1 : input.size(),
               Frame({static_cast<uint64_t>(dice.Below(kLastTag + 2)), number(), number()}));
}

}  // namespace

const Target kLaneTarget = {"lane", RunLane, LaneSeeds, MutateLane};

}  // namespace fanfold::fuzz
