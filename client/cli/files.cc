#include "client/cli/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <list>
#include <set>

#include "base/fd.h"
#include "client/cli/npy.h"
#include "client/cli/signals.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

namespace fs = std::filesystem;

void RequireCall(bool succeeded, const char* verb, const std::string& path) {
  if (succeeded) return;
  const std::string reason = std::generic_category().message(errno);
  internal::FailInvalid("cannot ", verb, " ", base::Quote(path), ": ", reason);
}

std::string ReadAll(const std::string& path) {
  const base::Fd file(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  RequireCall(file.valid() && fstat(file.get(), &status) == 0, "read", path);
  std::string bytes(std::max<size_t>(status.st_size + 1, 4096), '\0');
  for (size_t size = 0;;) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), &bytes[size], bytes.size() - size));
    RequireCall(count >= 0, "read", path);
    size += count;
    // A stream that is plainly something else, such as /dev/zero, may never end.
    if (count == 0 || bytes[0] != '\x93') {
      bytes.resize(size);
      return bytes;
    }
    if (size == bytes.size()) bytes.resize(2 * size);
  }
}

void WriteNpy(const base::Fd& file, const OutputFile& output) {
  RequireCall(file.valid(), "write", output.path);
  const std::string header = NpyHeader(output.tensor);
  for (auto rest : {std::as_bytes(std::span(header)), std::as_bytes(output.tensor.bytes())}) {
    while (!rest.empty()) {
      const ssize_t count = TEMP_FAILURE_RETRY(write(file.get(), rest.data(), rest.size()));
      RequireCall(count >= 0, "write", output.path);
      rest = rest.subspan(count);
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
  RequireCall(errno == 0, "write", path);
  return resolved;
}

// A file written beside its destination. The destructor removes what is left of the work.
class Replacement {
 public:
  Replacement(const std::string& path, size_t number)
      : path_(path),
        destination_(Resolve(path)),
        fresh_(destination_.parent_path() / base::Cat(".fanfold-", getpid(), "-", number)),
        backup_(fresh_.string() + ".old") {}
  Replacement(const Replacement&) = delete;
  ~Replacement() {
    unlink(fresh_.c_str());
    unlink(backup_.c_str());
  }

  void Write(const OutputFile& output) {
    const base::Fd file(open(fresh_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    struct stat old {};
    existed_ = stat(destination_.c_str(), &old) == 0;
    if (existed_ && file.valid()) fchmod(file.get(), old.st_mode & 0777);
    WriteNpy(file, output);
    RequireCall(fsync(file.get()) == 0, "write", path_);
  }

  void Commit() {
    backed_up_ = link(destination_.c_str(), backup_.c_str()) == 0;
    RequireCall(rename(fresh_.c_str(), destination_.c_str()) == 0, "write", path_);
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

Tensor LoadNpy(const std::string& path) {
  const auto bytes = std::make_shared<const std::string>(ReadAll(path));
  try {
    return ParseNpy(*bytes, bytes);
  } catch (const Error& error) {
    internal::Fail(error.code(), "cannot read ", base::Quote(path), ": ", error.what());
  }
}

void CheckWritable(const std::vector<std::string>& paths) {
  std::set<fs::path> seen;
  for (const std::string& path : paths) {
    if (IsStream(path)) continue;
    const fs::path file = Resolve(path);
    if (!seen.insert(file).second)
      internal::FailInvalid(base::Quote(path), " is given twice to -o");
    const bool directory = fs::is_directory(file);
    errno = EISDIR;
    RequireCall(!directory && access(file.parent_path().c_str(), W_OK) == 0 &&
                    (access(file.c_str(), W_OK) == 0 || errno == ENOENT),
                "write", path);
  }
}

void SaveAll(const std::vector<OutputFile>& files) {
  // A file-size limit then fails the write, and does not end the program in the middle of it.
  std::signal(SIGXFSZ, SIG_IGN);
  for (const OutputFile& file : files) {
    if (!IsStream(file.path)) continue;
    const char* path = file.path.c_str();
    WriteNpy(base::Fd(file.path == "-" ? dup(STDOUT_FILENO) : open(path, O_WRONLY)), file);
  }
  const SignalsHeld held;
  std::list<Replacement> replacements;
  try {
    for (const OutputFile& file : files) {
      if (IsStream(file.path)) continue;
      replacements.emplace_back(file.path, replacements.size()).Write(file);
    }
    for (Replacement& replacement : replacements) replacement.Commit();
  } catch (const Error&) {
    for (const Replacement& replacement : replacements) replacement.Undo();
    throw;
  }
}

}  // namespace fanfold::cli
