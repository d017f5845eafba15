#include "client/cli/outputs.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <list>
#include <set>

#include "base/fd.h"
#include "client/cli/formats/formats.h"
#include "client/cli/signals.h"
#include "client/cli/values/context.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

namespace fs = std::filesystem;

void CheckWriteCall(bool succeeded, const std::string& path) {
  if (succeeded) return;
  const std::string reason = std::generic_category().message(errno);
  internal::FailInvalid("cannot write ", base::Quote(path), ": ", reason);
}

Format FormatOf(const std::string& path) {
  return InContext("cannot write " + base::Quote(path), [&] { return FormatToWrite(path); });
}

struct EncodedFile {
  std::string path;
  std::vector<Bytes> pieces;
};

EncodedFile EncodeFile(const OutputFile& file) {
  const Format format = FormatOf(file.path);
  std::vector<std::string> notes;
  if (!HasKnownEnding(file.path) && std::filesystem::path(file.path).has_extension())
    notes.emplace_back("its ending names no format, so it is written as .npy");
  std::vector<Bytes> pieces = InContext("cannot write " + base::Quote(file.path),
                                        [&] { return Encode(format, file.tensors, notes); });
  for (const std::string& note : std::set(notes.begin(), notes.end())) Note(file.path, note);
  return {file.path, std::move(pieces)};
}

void WritePieces(const base::Fd& file, const EncodedFile& output) {
  CheckWriteCall(file.valid(), output.path);
  for (const Bytes& piece : output.pieces) {
    for (std::string_view rest = piece.view; !rest.empty();) {
      const ssize_t count = TEMP_FAILURE_RETRY(write(file.get(), rest.data(), rest.size()));
      CheckWriteCall(count >= 0, output.path);
      rest.remove_prefix(count);
    }
  }
}

bool IsStream(const std::string& path) {
  std::error_code missing;
  return path == "-" || fs::is_other(path, missing);
}

// Follows links, so that the file is replaced and the link stays.
fs::path Resolve(const std::string& path) {
  std::error_code error;
  fs::path resolved = fs::weakly_canonical(fs::absolute(path, error), error);
  errno = path.empty() ? ENOENT : error.value();
  CheckWriteCall(errno == 0, path);
  return resolved;
}

// A file that is written beside its destination, and then renamed over it. The destructor removes
// the temporary files.
class AtomicFile {
 public:
  AtomicFile(const std::string& path, size_t number)
      : path_(path),
        destination_(Resolve(path)),
        fresh_(destination_.parent_path() / base::Cat(".fanfold-", getpid(), "-", number)),
        backup_(fresh_.string() + ".old") {}
  AtomicFile(const AtomicFile&) = delete;
  ~AtomicFile() {
    unlink(fresh_.c_str());
    unlink(backup_.c_str());
  }

  void Write(const EncodedFile& output) {
    const base::Fd file(open(fresh_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    struct stat old {};
    existed_ = stat(destination_.c_str(), &old) == 0;
    if (existed_ && file.valid()) fchmod(file.get(), old.st_mode & 0777);
    WritePieces(file, output);
    CheckWriteCall(fsync(file.get()) == 0, path_);
  }

  void Commit() {
    backed_up_ = link(destination_.c_str(), backup_.c_str()) == 0;
    CheckWriteCall(rename(fresh_.c_str(), destination_.c_str()) == 0, path_);
    committed_ = true;
  }

  void Undo() const {
    if (committed_ && backed_up_) rename(backup_.c_str(), destination_.c_str());
    if (committed_ && !existed_) unlink(destination_.c_str());
  }

 private:
  const std::string path_;
  const fs::path destination_, fresh_, backup_;
  bool existed_ = false;
  bool backed_up_ = false;
  bool committed_ = false;
};

}  // namespace

bool TakesSeveral(const std::string& path) { return HoldsSeveral(FormatOf(path)); }

void CheckWritable(const std::vector<std::string>& paths) {
  std::set<fs::path> seen;
  for (const std::string& path : paths) {
    FormatOf(path);
    if (IsStream(path)) continue;
    const fs::path file = Resolve(path);
    if (!seen.insert(file).second)
      internal::FailInvalid(base::Quote(path), " is given twice to -o");
    const bool directory = fs::is_directory(file);
    errno = EISDIR;
    CheckWriteCall(!directory && access(file.parent_path().c_str(), W_OK) == 0 &&
                       (access(file.c_str(), W_OK) == 0 || errno == ENOENT),
                   path);
  }
}

void SaveAll(const std::vector<OutputFile>& outputs) {
  std::vector<EncodedFile> files;
  files.reserve(outputs.size());
  for (const OutputFile& output : outputs) files.push_back(EncodeFile(output));
  // A file-size limit then fails the write, and does not end the program in the middle of it.
  std::signal(SIGXFSZ, SIG_IGN);
  for (const EncodedFile& file : files) {
    if (!IsStream(file.path)) continue;
    const char* path = file.path.c_str();
    WritePieces(base::Fd(file.path == "-" ? dup(STDOUT_FILENO) : open(path, O_WRONLY)), file);
  }
  const SignalDeferral deferral;
  std::list<AtomicFile> replacements;
  try {
    for (const EncodedFile& file : files) {
      if (IsStream(file.path)) continue;
      replacements.emplace_back(file.path, replacements.size()).Write(file);
    }
    for (AtomicFile& replacement : replacements) replacement.Commit();
  } catch (const Error&) {
    for (const AtomicFile& replacement : replacements) replacement.Undo();
    throw;
  }
}

}  // namespace fanfold::cli
