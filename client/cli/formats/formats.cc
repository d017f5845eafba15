#include "client/cli/formats/formats.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "base/safetensors/header.h"
#include "base/shape.h"
#include "client/cli/formats/json.h"
#include "client/cli/formats/npy.h"
#include "client/cli/formats/npz.h"
#include "client/cli/formats/safetensors.h"
#include "client/cli/formats/table.h"
#include "client/cli/values/convert.h"
#include "client/cli/values/literal.h"
#include "client/cli/values/scanner.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

struct Ending {
  std::string_view text;
  Format format;
};

constexpr auto kEndings = std::to_array<Ending>({{".npy", Format::kNpy},
                                                 {".npz", Format::kNpz},
                                                 {".safetensors", Format::kSafetensors},
                                                 {".json", Format::kJson},
                                                 {".csv", Format::kCsv},
                                                 {".tsv", Format::kTsv}});
constexpr const char* kOurFormats = ".npy, .npz, .safetensors, .json, .csv or .tsv";

// The endings of other tools' formats. Writing .npy under one would give a file that the user's
// tool cannot open.
constexpr auto kOtherEndings = std::to_array<std::string_view>(
    {// Models and pickles.
     ".bin", ".ckpt", ".ggml", ".gguf", ".joblib", ".keras", ".msgpack", ".onnx", ".pb", ".pickle",
     ".pkl", ".pt", ".pt2", ".pth", ".tflite", ".tfrecord",
     // Arrays and tables.
     ".arrow", ".avro", ".db", ".feather", ".fits", ".h5", ".hdf", ".hdf5", ".jld2", ".mat", ".mtx",
     ".nc", ".nii", ".ods", ".orc", ".parquet", ".raw", ".rdata", ".rds", ".sqlite", ".xls",
     ".xlsx", ".zarr",
     // Text.
     ".html", ".jsonl", ".md", ".ndjson", ".toml", ".txt", ".xml", ".yaml", ".yml",
     // Images and sound.
     ".bmp", ".gif", ".jpeg", ".jpg", ".pdf", ".png", ".svg", ".tif", ".tiff", ".wav", ".webp",
     // Archives.
     ".7z", ".bz2", ".gz", ".lz4", ".tar", ".tgz", ".xz", ".zip", ".zst"});

std::string EndingOf(const std::string& path) {
  const std::string name = std::filesystem::path(path).filename();
  return absl::AsciiStrToLower(name.substr(std::min(name.rfind('.'), name.size())));
}

bool IsNpy(std::string_view start) { return start.starts_with('\x93'); }
bool IsZip(std::string_view start) {
  return start.starts_with("PK\3") || start.starts_with("PK\5");
}
bool IsUtf16(std::string_view start) {
  return start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF");
}

// A safetensors file starts with a 64-bit length whose high bytes are 0, which no text has. A .npy
// file has its version and its header's length in those bytes.
bool IsSafetensors(std::string_view start) {
  constexpr size_t kBrace = safetensors::kLengthBytes;
  return start.size() > kBrace && start[kBrace] == '{' && start[kBrace - 1] == '\0' &&
         !start.starts_with("\x93NUMPY");
}

bool IsText(std::string_view start) {
  return std::ranges::none_of(start.substr(0, 4096), [](uint8_t c) { return c < '\t'; });
}

// Excel's "Unicode text" and PowerShell write UTF-16.
std::string FromUtf16(std::string_view bytes) {
  std::string text(2 * bytes.size(), '\0');
  char* in = const_cast<char*>(bytes.data());
  char* out = text.data();
  size_t in_left = bytes.size(), out_left = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  const size_t status = iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (status == SIZE_MAX) internal::FailInvalid("it begins as UTF-16 text, but is not valid");
  text.resize(text.size() - out_left);
  return text;
}

FileContents DecodeText(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const std::string_view start = Scanner(text).Rest();
  if (start.starts_with('{')) return ReadJson(text);
  if (!start.starts_with('[')) return ReadTable(text);
  return {.entries = {{"0", [plain = ParseLiteral(text)] { return plain; }}}};
}

}  // namespace

bool HasKnownEnding(const std::string& path) {
  const std::string ending = EndingOf(path);
  return std::ranges::count(kEndings, ending, &Ending::text) > 0 ||
         std::ranges::count(kOtherEndings, ending) > 0;
}

bool CouldBeReadable(std::string_view start) {
  return IsNpy(start) || IsZip(start) || IsSafetensors(start) || IsUtf16(start) || IsText(start);
}

FileContents Decode(const Bytes& file, const std::string& path) {
  const std::string_view bytes = file.view;
  if (bytes.empty()) internal::FailInvalid("the file is empty");
  if (IsSafetensors(bytes)) return ReadSafetensors(file);
  if (IsNpy(bytes)) return {.entries = {{"0", [file] { return ParseNpy(file.view, file.owner); }}}};
  if (IsZip(bytes)) return ReadNpz(file);
  const std::string ending = EndingOf(path);
  if (ending == ".safetensors") return ReadSafetensors(file);
  if (ending == ".npy" || ending == ".npz") internal::FailInvalid("it is not a ", ending, " file");
  if (IsUtf16(bytes)) return DecodeText(FromUtf16(bytes));
  if (IsText(bytes)) return DecodeText(bytes);
  internal::FailInvalid("it is not a ", kOurFormats, " file");
}

Format FormatToWrite(const std::string& path) {
  const std::string ending = EndingOf(path);
  if (std::ranges::count(kOtherEndings, ending) > 0) {
    internal::FailInvalid(ending, " is a format that fanfold does not write; use ", kOurFormats);
  }
  const auto* found = std::ranges::find(kEndings, ending, &Ending::text);
  return found == kEndings.end() ? Format::kNpy : found->format;
}

bool HoldsSeveral(Format format) {
  return format == Format::kNpz || format == Format::kSafetensors || format == Format::kJson;
}

std::vector<Bytes> Encode(Format format, std::vector<NamedTensor> tensors,
                          std::vector<std::string>& notes) {
  if (format == Format::kJson) return WriteJson(tensors);
  std::erase_if(tensors, [](const NamedTensor& each) { return !each.tensor; });
  if (format == Format::kSafetensors) return WriteSafetensors(tensors);
  if (format == Format::kCsv || format == Format::kTsv) {
    const Tensor& tensor = tensors[0].tensor;
    std::string text = FormatTable(tensor, format == Format::kCsv ? ',' : '\t');
    if (tensor.size() == 0 || std::ranges::count(tensor.shape(), 1) > 0) {
      notes.push_back("a table does not keep the shape " + base::FormatShape(tensor.shape()));
    }
    return {Bytes::Of(std::move(text))};
  }
  for (NamedTensor& each : tensors) {
    if (each.tensor.dtype() != DType::kBFloat16) continue;
    notes.emplace_back("NumPy has no bfloat16, so the file holds the same values as float32");
    each.tensor = Convert(each.tensor, DType::kFloat32);
  }
  if (format == Format::kNpz) return WriteNpz(tensors);
  return {Bytes::Of(NpyHeader(tensors[0].tensor)), Bytes::Of(tensors[0].tensor)};
}

}  // namespace fanfold::cli
