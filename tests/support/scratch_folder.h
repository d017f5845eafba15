// A temporary folder, for tests in C++.

#ifndef FANFOLD_TESTS_SUPPORT_SCRATCH_FOLDER_H_
#define FANFOLD_TESTS_SUPPORT_SCRATCH_FOLDER_H_

#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>

namespace fanfold::test {

// It goes, with its contents, when the object does.
class ScratchFolder {
 public:
  ScratchFolder() {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "fanfold-XXXXXX";
};

}  // namespace fanfold::test

#endif  // FANFOLD_TESTS_SUPPORT_SCRATCH_FOLDER_H_
