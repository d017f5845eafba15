// The checkpoint reader refuses a file, or gives tensors that the store could have held, and that
// survive being written and read again.

#include <sys/mman.h>
#include <zlib.h>

#include <cstring>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "base/fd.h"
#include "base/status.h"
#include "server/store/checkpoint_file.h"
#include "tests/fuzz/target.h"

namespace fanfold::fuzz {
namespace {

using nlohmann::json;

class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes = {}) {
    std::ofstream(path(), std::ios::binary) << bytes;
  }
  std::string path() const { return base::Cat("/proc/self/fd/", fd_.get()); }

 private:
  base::Fd fd_{memfd_create("checkpoint", MFD_CLOEXEC)};
};

std::string CheckpointFile(const server::Snapshot& snapshot,
                           const server::ResidentMemory& resident_memory) {
  const MemoryFile file;
  const absl::Status status = server::WriteCheckpoint(file.path(), snapshot, resident_memory);
  Require(status.ok(), "what was read can be written", status);
  std::ifstream written(file.path(), std::ios::binary);
  return {std::istreambuf_iterator<char>(written), {}};
}

bool RunCheckpoint(std::string_view input) {
  kernels::BufferPool pool(int64_t{1} << 30);
  const server::ResidentMemory resident_memory(pool, nullptr);
  const auto snapshot = server::ReadCheckpoint(MemoryFile(input).path(), resident_memory);
  if (!snapshot.ok()) {
    Require(absl::IsDataLoss(snapshot.status()) || absl::IsFailedPrecondition(snapshot.status()),
            "a refused file is damaged, or of another format", snapshot.status());
    Require(pool.used_bytes() == 0, "a refused file leaves no memory taken");
    return false;
  }
  for (const auto& [key, resident] : *snapshot) {
    Require(!key.name.empty(), "every tensor has a name");
    Require(resident.version != 0 && resident.version != std::numeric_limits<uint64_t>::max(),
            "neither a tensor's version nor the next is 0");
  }
  const std::string written = CheckpointFile(*snapshot, resident_memory);
  const auto again = server::ReadCheckpoint(MemoryFile(written).path(), resident_memory);
  Require(again.ok() && CheckpointFile(*again, resident_memory) == written,
          "a written file reads back the same", again.status());
  return true;
}

std::vector<std::string> CheckpointSeeds() {
  kernels::BufferPool pool(1 << 20);
  const server::ResidentMemory resident_memory(pool, nullptr);
  server::Snapshot all;
  std::vector<std::string> seeds = {CheckpointFile(all, resident_memory)};
  for (const DType dtype : kAllDTypes) {
    const auto count = std::ssize(all);
    const server::Resident resident{
        *pool.AllocateTensor(dtype, kernels::Shape(count % 3, count % 4)), all.size() + 1};
    std::ranges::fill(resident.tensor.bytes(), std::byte{1});
    const server::Key key{count % 2 == 0 ? "" : "a/b%", base::Cat("w/", count)};
    seeds.push_back(CheckpointFile({{key, resident}}, resident_memory));
    all[key] = resident;
  }
  seeds.push_back(CheckpointFile(all, resident_memory));
  return seeds;
}

// Gives the header the checksum that docs/resident-tensors.md describes.
void Seal(json& header, std::string_view data) {
  const std::map<std::string, std::string> dtypes = {
      {"F32", "float32"},   {"F64", "float64"}, {"F16", "float16"},
      {"BF16", "bfloat16"}, {"I8", "int8"},     {"U8", "uint8"},
      {"I32", "int32"},     {"I64", "int64"},   {"BOOL", "bool"}};
  json& metadata = header.at("__metadata__");
  const json versions = json::parse(metadata.at("fanfold_versions").get<std::string>());
  std::map<server::Key, std::string> summed;
  for (const auto& [name, version] : versions.items()) {
    const json& entry = header.at(name);
    const json& offsets = entry.at("data_offsets");
    const size_t begin = std::stoull(offsets.at(0).dump()), end = std::stoull(offsets.at(1).dump());
    const size_t slash = name.find('/');
    summed[{absl::StrReplaceAll(name.substr(0, slash), {{"%25", "%"}, {"%2F", "/"}}),
            name.substr(slash + 1)}] =
        base::Cat(name, " ", dtypes.at(entry.at("dtype")), entry.at("shape").dump(), " ",
                  version.dump(), "\n", data.substr(begin, end - begin));
  }
  uLong crc = 0;
  for (const auto& [key, text] : summed)
    crc = crc32_z(crc, reinterpret_cast<const Bytef*>(text.data()), text.size());
  metadata["fanfold_crc32"] = base::Cat(crc);
}

void MutateValue(json& value, Dice& dice) {
  if (value.is_structured() && !value.empty() && !dice.OneIn(8)) {
    const auto member = std::next(value.begin(), dice.Below(value.size()));
    if (!dice.OneIn(8)) return MutateValue(*member, dice);
    value.erase(member);
  } else if (value.is_array() && !dice.OneIn(4)) {
    value.push_back(dice.Integer());
  } else if (value.is_string() && !dice.OneIn(4)) {
    dice.Scramble(value.get_ref<std::string&>());
  } else {
    value = dice.OneIn(2) ? json(dice.Integer())
                          : dice.From<json>({json(), json(1e300), json(0.5), json(~uint64_t{0}),
                                             json("U8"), json::array({value}), json::object()});
  }
}

// The versions are JSON within a string, and repeat the tensors' names.
void MutateHeader(json& header, Dice& dice) {
  if (dice.OneIn(2)) return MutateValue(header, dice);
  json& text = header.at("__metadata__").at("fanfold_versions");
  json versions = json::parse(text.get<std::string>());
  if (dice.OneIn(2) || versions.empty()) {
    MutateValue(versions, dice);
  } else {
    const std::string old = std::next(versions.begin(), dice.Below(versions.size())).key();
    std::string name = dice.OneIn(8) ? old.substr(0, old.find('/') + 1) : old;
    if (name == old) dice.Scramble(name);
    for (json* object : {&header, &versions}) {
      const json moved = object->at(old);
      object->erase(old);
      (*object)[name] = moved;
    }
  }
  header.at("__metadata__")["fanfold_versions"] = versions.dump();
}

void MutateCheckpoint(std::string& input, std::string_view /*other*/, Dice& dice) {
  uint64_t length = 0;
  if (input.size() < sizeof(length) || dice.OneIn(8)) return dice.Scramble(input);
  std::memcpy(&length, input.data(), sizeof(length));
  std::string text = input.substr(sizeof(length), length);
  const std::string data = input.substr(sizeof(length) + text.size());
  try {
    json header = json::parse(text);
    MutateHeader(header, dice);
    text = header.dump();
    Seal(header, data);
    text = header.dump();
  } catch (const std::exception&) {
    if (dice.OneIn(2)) dice.Scramble(text);
  }
  length = text.size();
  input = std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text + data;
}

}  // namespace

const Target kCheckpointTarget = {"checkpoint", RunCheckpoint, CheckpointSeeds, MutateCheckpoint};

}  // namespace fanfold::fuzz
