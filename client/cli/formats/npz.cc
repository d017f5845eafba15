#include "client/cli/formats/npz.h"

#include <zip.h>

#include <algorithm>
#include <array>

#include "client/cli/formats/npy.h"
#include "client/cli/values/convert.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

constexpr std::string_view kMemberEnding = ".npy";

// The most that deflate can shrink anything.
constexpr uint64_t kLargestRatio = 1032;

// This many bytes hold any header that NumPy writes for a plain array.
constexpr uint64_t kNpyStartBytes = 1 << 17;

using ZipSource = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;
using ZipArchive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
using ZipMember = std::unique_ptr<zip_file_t, decltype(&zip_fclose)>;

[[noreturn]] void RefuseZip(const std::string& why) {
  internal::FailInvalid("the zip archive is damaged or cut short: ", why);
}

// The archive takes a reference of its own to the source.
ZipArchive OpenZip(const ZipSource& source, int flags) {
  zip_error_t error;
  zip_error_init(&error);
  ZipArchive archive(zip_open_from_source(source.get(), flags, &error), zip_discard);
  const std::string why = zip_error_strerror(&error);
  zip_error_fini(&error);
  if (!archive) RefuseZip(why);
  zip_source_keep(source.get());
  return archive;
}

// Returns how many bytes there were, up to `count`. The checksum is verified at the member's end.
uint64_t Inflate(const ZipMember& member, char* out, uint64_t count) {
  uint64_t done = 0;
  while (done < count) {
    // The member is read in pieces, since zlib counts in 32 bits.
    const int64_t read =
        zip_fread(member.get(), out + done, std::min<uint64_t>(count - done, 1 << 30));
    if (read < 0) RefuseZip(zip_file_strerror(member.get()));
    if (read == 0) break;
    done += read;
  }
  return done;
}

Tensor ReadMember(zip_t* archive, const zip_stat_t& stat, uint64_t archive_bytes) {
  if (stat.encryption_method != ZIP_EM_NONE) internal::FailInvalid("it is encrypted");
  if (stat.comp_method != ZIP_CM_STORE && stat.comp_method != ZIP_CM_DEFLATE) {
    internal::FailInvalid("its compression is not deflate, which is what NumPy uses");
  }
  const uint64_t ratio = stat.comp_method == ZIP_CM_STORE ? 1 : kLargestRatio;
  if (stat.comp_size > archive_bytes || stat.size > stat.comp_size * ratio) {
    RefuseZip(base::Cat("it claims ", stat.size, " bytes, which it cannot hold"));
  }
  const ZipMember member(zip_fopen_index(archive, stat.index, 0), zip_fclose);
  if (!member) RefuseZip(zip_strerror(archive));
  std::string start(std::min(stat.size, kNpyStartBytes), '\0');
  start.resize(Inflate(member, start.data(), start.size()));
  CheckNpy(start, stat.size);
  RequireMemoryFor(stat.size);

  const Tensor buffer = Tensor::Empty(DType::kUInt8, {static_cast<int64_t>(stat.size)});
  char* bytes = reinterpret_cast<char*>(buffer.bytes().data());
  const uint64_t rest = stat.size - start.copy(bytes, start.size());
  char beyond = 0;
  if (Inflate(member, bytes + start.size(), rest) != rest || Inflate(member, &beyond, 1) != 0) {
    RefuseZip("the array has another size than its entry says");
  }
  return ParseNpy({bytes, stat.size}, buffer.owner());
}

void RequireZipCall(bool succeeded, const char* reason) {
  if (!succeeded) internal::Fail(Code::kInternal, "cannot make the zip archive: ", reason);
}

void AddMember(zip_t* archive, const std::string& name, const Bytes& header, const Bytes& data) {
  const auto fragment = [](const Bytes& bytes) {
    return zip_buffer_fragment_t{reinterpret_cast<uint8_t*>(const_cast<char*>(bytes.view.data())),
                                 bytes.view.size()};
  };
  const std::array fragments = {fragment(header), fragment(data)};
  zip_source_t* source =
      zip_source_buffer_fragment(archive, fragments.data(), data.view.empty() ? 1 : 2, 0);
  const int64_t index = zip_file_add(archive, name.c_str(), source, ZIP_FL_ENC_UTF_8);
  if (index < 0) zip_source_free(source);
  const bool added = index >= 0 && zip_set_file_compression(archive, index, ZIP_CM_STORE, 0) == 0;
  RequireZipCall(added, zip_strerror(archive));
}

}  // namespace

FileContents ReadNpz(const Bytes& file) {
  const ZipSource source(zip_source_buffer_create(file.view.data(), file.view.size(), 0, nullptr),
                         zip_source_free);
  const std::shared_ptr<zip_t> archive = OpenZip(source, ZIP_RDONLY);
  FileContents contents{.named = true};
  const int64_t count = zip_get_num_entries(archive.get(), 0);
  for (int64_t i = 0; i < count; ++i) {
    zip_stat_t stat;
    if (zip_stat_index(archive.get(), i, 0, &stat) != 0) RefuseZip(zip_strerror(archive.get()));
    std::string_view name = stat.name;
    // macOS adds a second member for each file, which holds its attributes.
    if (!name.ends_with(kMemberEnding) || name.starts_with("__MACOSX/")) continue;
    name.remove_suffix(kMemberEnding.size());
    contents.entries.push_back({std::string(name), [file, archive, stat] {
                                  return ReadMember(archive.get(), stat, file.view.size());
                                }});
  }
  if (contents.entries.empty() && count > 0) {
    internal::FailInvalid(
        "it is a zip archive with no .npy in it, such as .pt or .xlsx; save it as .safetensors, "
        ".npz or .csv");
  }
  return contents;
}

std::vector<Bytes> WriteNpz(const std::vector<NamedTensor>& tensors) {
  const ZipSource source(zip_source_buffer_create(nullptr, 0, 0, nullptr), zip_source_free);
  std::vector<Bytes> headers;
  ZipArchive archive = OpenZip(source, ZIP_TRUNCATE);
  for (const auto& [name, tensor] : tensors) {
    headers.push_back(Bytes::Of(NpyHeader(tensor)));
    AddMember(archive.get(), base::Cat(name, kMemberEnding), headers.back(), Bytes::Of(tensor));
  }
  zip_t* closing = archive.release();
  if (zip_close(closing) != 0) {
    archive.reset(closing);
    RequireZipCall(false, zip_strerror(closing));
  }
  zip_stat_t stat;
  RequireZipCall(zip_source_stat(source.get(), &stat) == 0 && zip_source_open(source.get()) == 0,
                 "it cannot be read back");
  std::string bytes(stat.size, '\0');
  RequireZipCall(zip_source_read(source.get(), bytes.data(), bytes.size()) == bytes.size(),
                 "it cannot be read back");
  return {Bytes::Of(std::move(bytes))};
}

}  // namespace fanfold::cli
