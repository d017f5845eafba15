#include "base/safetensors/header.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/shape.h"
#include "base/status.h"

namespace fanfold::safetensors {
namespace {

using nlohmann::json;

constexpr uint64_t kLargestHeader = 100'000'000;  // The format's own limit.
constexpr const char* kMetadataKey = "__metadata__";

// The format's name for each DType, in the enum's order.
constexpr std::array<std::string_view, kAllDTypes.size()> kStoredDTypes = {
    "F32", "F64", "F16", "BF16", "I8", "U8", "I32", "I64", "BOOL"};

// The bytes of an element, or 0 for a dtype that no reader here converts.
int64_t WidthOf(std::string_view stored) {
  if (const std::optional<DType> dtype = FindDType(stored)) return ElementBytes(*dtype);
  if (stored == "I16" || stored == "U16") return 2;
  return stored == "U32" ? 4 : stored == "U64" ? 8 : 0;
}

// Returns -1 unless the value is a whole number that fits in int64. The library would cast any.
int64_t CountIn(const json& value) {
  return value.is_number_unsigned() ? std::max<int64_t>(value.get<int64_t>(), -1) : -1;
}

// Throws json::exception if the description lacks something.
absl::StatusOr<Entry> ParseEntry(const std::string& name, const json& description,
                                 int64_t data_bytes) {
  Entry entry{.name = name,
              .dtype = description.at("dtype").get<std::string>(),
              .begin = CountIn(description.at("data_offsets").at(0)),
              .end = CountIn(description.at("data_offsets").at(1))};
  for (const json& size : description.at("shape").get_ref<const json::array_t&>())
    entry.shape.push_back(CountIn(size));
  const int64_t count = base::CheckedElementCount(entry.shape).value_or(-1);
  const int64_t width = WidthOf(entry.dtype);
  if (count < 0 || entry.begin < 0 || entry.end < entry.begin || entry.end > data_bytes ||
      (width > 0 && entry.end - entry.begin != count * width)) {
    return Damaged(
        base::Cat("the bytes of ", base::Quote(name), " do not fit its shape or the file"));
  }
  return entry;
}

absl::Status CheckCoverage(const std::vector<Entry>& entries, int64_t data_bytes) {
  std::vector<const Entry*> filled;
  for (const Entry& entry : entries) {
    if (entry.end > entry.begin) filled.push_back(&entry);
  }
  std::ranges::sort(filled, {}, &Entry::begin);
  int64_t covered = 0;
  for (const Entry* entry : filled) {
    if (entry->begin < covered)
      return Damaged(base::Cat(base::Quote(entry->name), " overlaps another tensor"));
    if (entry->begin > covered) break;
    covered = entry->end;
  }
  return covered == data_bytes ? absl::OkStatus() : Damaged("it holds bytes of no tensor");
}

}  // namespace

std::string StoredDType(DType dtype) {
  return std::string(kStoredDTypes[static_cast<size_t>(dtype)]);
}

std::optional<DType> FindDType(std::string_view stored) {
  const auto* found = std::ranges::find(kStoredDTypes, stored);
  if (found == kStoredDTypes.end()) return std::nullopt;
  return kAllDTypes[found - kStoredDTypes.begin()];
}

absl::Status Damaged(std::string_view why) {
  return absl::DataLossError(base::Cat("is damaged: ", why));
}

absl::StatusOr<int64_t> ParseLength(std::string_view start, int64_t file_bytes) {
  uint64_t length = 0;
  if (start.copy(reinterpret_cast<char*>(&length), kLengthBytes) < kLengthBytes ||
      length > kLargestHeader || kLengthBytes + length > file_bytes) {
    return Damaged("it is cut short, or is no safetensors file");
  }
  return length;
}

absl::StatusOr<Header> ParseHeader(std::string_view text, int64_t data_bytes) {
  Header header;
  try {
    const json parsed = json::parse(text);
    for (const auto& [name, value] : parsed.get_ref<const json::object_t&>()) {
      if (name != kMetadataKey) {
        FANFOLD_ASSIGN_OR_RETURN(header.entries.emplace_back(),
                                 ParseEntry(name, value, data_bytes));
      } else if (!value.is_null()) {
        for (const auto& [key, item] : value.get_ref<const json::object_t&>())
          header.metadata[key] = item.get<std::string>();
      }
    }
  } catch (const json::exception& error) {
    return Damaged(base::Cat("its header is not valid: ", base::Quote(error.what())));
  }
  FANFOLD_RETURN_IF_ERROR(CheckCoverage(header.entries, data_bytes));
  return header;
}

absl::StatusOr<Layout> LayOut(const Header& header) {
  Layout layout;
  json described = json::object();
  int64_t offset = 0;
  // Widest elements first, so that every tensor is aligned for readers that map the file.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (size_t i = 0; i < header.entries.size(); ++i) {
      const Entry& entry = header.entries[i];
      if (WidthOf(entry.dtype) != width) continue;
      if (entry.name == kMetadataKey)
        return base::Invalid("safetensors reserves the name ", kMetadataKey);
      const int64_t bytes = width * *base::CheckedElementCount(entry.shape);
      layout.order.push_back(i);
      described[entry.name] = {{"dtype", entry.dtype},
                               {"shape", entry.shape},
                               {"data_offsets", {offset, offset + bytes}}};
      offset += bytes;
    }
  }
  if (!header.metadata.empty()) described[kMetadataKey] = header.metadata;
  std::string text = described.dump();
  text.append(-text.size() % 8, ' ');
  const uint64_t length = text.size();
  if (length > kLargestHeader) {
    return absl::ResourceExhaustedError(
        "the tensors' names are more than a safetensors header can hold");
  }
  layout.prefix = std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
  return layout;
}

}  // namespace fanfold::safetensors
