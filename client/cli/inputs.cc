#include "client/cli/inputs.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/fd.h"
#include "base/shape.h"
#include "client/cli/formats/formats.h"
#include "client/cli/values/context.h"
#include "client/cli/values/convert.h"
#include "client/cli/values/literal.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

// An element takes up to 10 bytes on the wire, so several operands of this size fit in one message.
constexpr int64_t kMostPlainElements = 1 << 18;

constexpr size_t kMostNamesListed = 20;

void CheckReadCall(bool succeeded) {
  if (!succeeded) internal::FailInvalid(std::generic_category().message(errno));
}

Bytes ReadStream(const base::Fd& stream) {
  std::string bytes(4096, '\0');
  for (size_t size = 0;;) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(stream.get(), &bytes[size], bytes.size() - size));
    CheckReadCall(count >= 0);
    size += count;
    // A stream that is plainly something else, such as /dev/zero, may never end.
    if (count == 0 || (size == bytes.size() && !CouldBeReadable(bytes))) {
      bytes.resize(size);
      return Bytes::Of(std::move(bytes));
    }
    if (size < bytes.size()) continue;
    RequireMemoryFor(3 * size);
    bytes.resize(2 * size);
  }
}

// A regular file is mapped, so only the tensors that are used are read from it.
Bytes LoadBytes(const std::string& path) {
  const base::Fd file(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  CheckReadCall(file.valid() && fstat(file.get(), &status) == 0);
  const size_t size = status.st_size;
  if (path == "-" || !S_ISREG(status.st_mode) || size == 0) return ReadStream(file);
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  // Some file systems cannot map.
  if (data == MAP_FAILED && errno == ENODEV) return ReadStream(file);
  CheckReadCall(data != MAP_FAILED);
  return {{static_cast<const char*>(data), size},
          std::shared_ptr<void>(data, [size](void* mapped) { munmap(mapped, size); })};
}

template <typename Range, typename Name = std::identity>
std::string ListNames(const Range& range, Name name = {}) {
  std::string list;
  size_t count = 0;
  for (const auto& each : range) {
    if (++count > kMostNamesListed) return base::Cat(list, ", ... (", range.size(), " in all)");
    absl::StrAppend(&list, count == 1 ? "" : ", ", base::Quote(std::invoke(name, each)));
  }
  return list;
}

FileContents Open(const std::string& path) {
  FileContents contents = Decode(LoadBytes(path), path);
  for (const std::string& note : contents.notes) Note(path, note);
  std::set<std::string_view> names;
  for (const FileEntry& entry : contents.entries) {
    if (!names.insert(entry.name).second)
      internal::FailInvalid("it has two tensors named ", base::Quote(entry.name));
  }
  return contents;
}

// Returns the entries of one namespace of a checkpoint, without the namespace in their names. The
// entries of any other file are returned unchanged.
std::vector<FileEntry> EntriesOfNamespace(const FileContents& contents, const std::string& wanted) {
  const std::set<std::string> present(contents.name_spaces.begin(), contents.name_spaces.end());
  if (present.empty()) return contents.entries;
  if (present.size() > 1 && !present.contains(wanted)) {
    internal::FailInvalid("the checkpoint has the namespaces ", ListNames(present), ", and not ",
                          base::Quote(wanted), "; choose one with --namespace");
  }
  std::vector<FileEntry> entries;
  for (size_t i = 0; i < contents.entries.size(); ++i) {
    if (present.size() > 1 && contents.name_spaces[i] != wanted) continue;
    const auto& [key, read] = contents.entries[i];
    entries.push_back({key.substr(key.find('/') + 1), read});
  }
  return entries;
}

FileEntry Pick(const FileContents& contents, const std::optional<std::string>& name,
               const std::string& name_space) {
  const std::vector<FileEntry>& entries = contents.entries;
  if (entries.empty()) internal::FailInvalid("it holds no tensor");
  if (!name) {
    if (entries.size() == 1) return entries[0];
    internal::FailInvalid("it holds several tensors; write FILE:NAME with one of ",
                          ListNames(entries, &FileEntry::name));
  }
  const auto exact = std::ranges::find(entries, *name, &FileEntry::name);
  if (exact != entries.end()) return *exact;
  for (const FileEntry& entry : EntriesOfNamespace(contents, name_space)) {
    if (entry.name == *name) return entry;
  }
  internal::Fail(Code::kNotFound, "it has no tensor ", base::Quote(*name), ", only ",
                 ListNames(entries, &FileEntry::name));
}

Operand WithDType(const Operand& operand, std::optional<DType> dtype) {
  if (!dtype) return operand;
  const auto* plain = operand.get_if<Plain>();
  return plain ? Convert(*plain, *dtype) : Convert(*operand.get_if<Tensor>(), *dtype);
}

bool IsFile(const std::string& path) {
  std::error_code missing;
  return path == "-" ||
         (std::filesystem::exists(path, missing) && !std::filesystem::is_directory(path, missing));
}

// Both a path and a name may hold colons, so the path is the longest prefix that is a file.
std::pair<std::string, std::optional<std::string>> SplitName(const std::string& text) {
  for (size_t end = text.size(); end > 0 && end != std::string::npos;
       end = text.rfind(':', end - 1)) {
    if (!IsFile(text.substr(0, end))) continue;
    if (end == text.size()) break;
    return {text.substr(0, end), text.substr(end + 1)};
  }
  return {text, std::nullopt};
}

}  // namespace

Operand ReadOperand(const std::string& text, const std::string& name_space,
                    std::optional<DType> dtype) {
  if (text.starts_with('@')) {
    if (dtype) internal::FailInvalid("--dtype takes a file or a literal, not ", base::Quote(text));
    return Resident{text.substr(1)};
  }
  const auto split = SplitName(text);
  const std::string& path = split.first;
  // A name such as "1 (copy).npy" starts as a literal does.
  if (LooksLikeLiteral(text) && !HasKnownEnding(path)) {
    if (std::error_code error; std::filesystem::is_regular_file(text, error)) {
      internal::FailInvalid(base::Quote(text), " is both a literal and a file here; write ./", text,
                            " for the file, or put a space before the literal");
    }
    return InContext("cannot read " + base::Quote(text),
                     [&] { return WithDType(ParseLiteral(text), dtype); });
  }
  const FileEntry entry = InContext("cannot read " + base::Quote(path),
                                    [&] { return Pick(Open(path), split.second, name_space); });
  return InContext("cannot read " + base::Quote(text),
                   [&] { return WithDType(entry.read(), dtype); });
}

Tensors ReadAll(const std::string& path, const std::string& name_space,
                std::optional<DType> dtype) {
  return InContext("cannot read " + base::Quote(path), [&] {
    const FileContents contents = Open(path);
    if (!contents.named) {
      internal::FailInvalid("--all takes names from the file, which only .safetensors and .npz ",
                            "have; write put NAME FILE");
    }
    std::vector<Tensors::Named> tensors;
    for (const FileEntry& entry : EntriesOfNamespace(contents, name_space)) {
      tensors.emplace_back(entry.name, InContext(base::Quote(entry.name), [&] {
                             const Tensor tensor = *entry.read().get_if<Tensor>();
                             const DType own = tensor.dtype();
                             const bool converts =
                                 dtype && (IsFloat(*dtype) ? IsFloat(own) : IsInteger(own));
                             return converts ? Convert(tensor, *dtype) : tensor;
                           }));
    }
    if (const size_t others = contents.entries.size() - tensors.size(); others > 0) {
      Note(path, base::Cat("left out ", others, " tensor(s) of other namespaces than ",
                           base::Quote(name_space)));
    }
    return Tensors(std::move(tensors));
  });
}

void TypeLargeTables(std::vector<Operand>& operands) {
  std::optional<DType> floats;
  for (const Operand& operand : operands) {
    const auto* tensor = operand.get_if<Tensor>();
    if (!floats && tensor != nullptr && IsFloat(tensor->dtype())) floats = tensor->dtype();
  }
  for (Operand& operand : operands) {
    const auto* plain = operand.get_if<Plain>();
    if (plain == nullptr || *base::CheckedElementCount(plain->shape) <= kMostPlainElements)
      continue;
    const DType own = DefaultDType(*plain);
    operand = Convert(*plain, IsFloat(own) ? floats.value_or(own) : own);
  }
}

}  // namespace fanfold::cli
