#include "tests/kernels/cuda/host_kernel.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/codegen/headers.h"
#include "kernels/cuda/codegen/lower.h"
#include "tests/kernels/cuda/host_grid.h"

namespace fanfold::kernels::test {
namespace {

namespace fs = std::filesystem;

// Unoptimized, and with no system header or library, since compiling takes most of the tests' time.
constexpr std::array kHostFlags = {
    "-std=c++20",
    "-O0",
    "-w",
    "-pipe",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-ffp-contract=off",
    "-fsanitize=alignment,bounds,shift-exponent,integer-divide-by-zero",
    "-fsanitize-undefined-trap-on-error",
    "-nostdinc",
    "-nostdlib"};

constexpr char kHostEpilogue[] = R"(
#pragma GCC visibility push(default)
extern "C" const size_t fanfold_parameter_bytes = sizeof(fanfold::kernels::cuda::Parameter);
extern "C" void fanfold_host_entry(fanfold::kernels::test::HostThread* thread, const void* p) {
  using namespace fanfold::kernels::cuda;
  host_thread = thread;
  fanfold_kernel(*static_cast<const Parameter*>(p));
}
)";

std::string ReadText(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return std::move(text).str();
}

std::string HashName(const std::string& text) {
  return absl::StrCat(absl::Hex(std::hash<std::string>()(text)));
}

// A folder with the headers, named for them so that a change to one starts afresh.
fs::path MakeHeaderFolder() {
  std::map<std::string, std::string> files;
  for (const cuda::Header& header : cuda::Headers()) files[header.name] = header.text;
  for (const char* name :
       {"tests/kernels/cuda/host_builtins.h", "tests/kernels/cuda/host_thread.h"})
    files[name] = ReadText(fs::path(FANFOLD_SOURCE_DIR) / name);
  std::string all = kHostEpilogue;
  for (const char* flag : kHostFlags) all += flag;
  for (const auto& [name, text] : files) all += text;

  fs::path folder = fs::path(FANFOLD_HOST_KERNEL_DIR) / HashName(all);
  const fs::path draft = base::Cat(folder.string(), ".", getpid());
  for (const auto& [name, text] : files) {
    fs::create_directories((draft / name).parent_path());
    std::ofstream(draft / name) << text;
  }
  std::error_code already_there;
  fs::rename(draft, folder, already_there);
  fs::remove_all(draft);
  return folder;
}

bool RunCompiler(std::vector<std::string> arguments, const std::string& log) {
  arguments.insert(arguments.begin(), kHostFlags.begin(), kHostFlags.end());
  arguments.insert(arguments.begin(), FANFOLD_HOST_COMPILER);
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(),
                                   O_WRONLY | O_CREAT | O_TRUNC, 0644);
  pid_t child = 0;
  const int error = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  return error == 0 && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0;
}

absl::StatusOr<fs::path> BuildLibrary(const std::string& source) {
  static const fs::path kFolder = MakeHeaderFolder();
  fs::path library = kFolder / (HashName(source) + ".so");
  if (fs::exists(library)) return library;
  const std::string draft = base::Cat(library.string(), ".", gettid());
  std::ofstream(draft + ".cc") << "#include \"tests/kernels/cuda/host_builtins.h\"\n"
                               << source << kHostEpilogue;
  if (!RunCompiler({"-I", kFolder, draft + ".cc", "-o", draft}, draft + ".log"))
    return absl::InternalError(
        base::Cat(draft, ".cc does not compile:\n", ReadText(draft + ".log")));
  fs::rename(draft, library);
  fs::remove(draft + ".cc");
  fs::remove(draft + ".log");
  return library;
}

}  // namespace

absl::StatusOr<const HostKernel*> HostKernel::Load(const std::string& source) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<std::string, HostKernel>;
  std::unique_lock lock(mutex);
  if (const auto found = loaded.find(source); found != loaded.end()) return &found->second;
  lock.unlock();

  FANFOLD_ASSIGN_OR_RETURN(const fs::path path, BuildLibrary(source));
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) return absl::InternalError(dlerror());
  HostKernel kernel;
  kernel.entry_ = dlsym(library, "fanfold_host_entry");
  kernel.parameter_bytes_ = *static_cast<const size_t*>(dlsym(library, "fanfold_parameter_bytes"));
  lock.lock();
  return &loaded.try_emplace(source, kernel).first->second;
}

absl::Status HostKernel::Run(uint32_t blocks, const void* parameter) const {
  return RunGrid(reinterpret_cast<HostEntry>(entry_), blocks, parameter);
}

}  // namespace fanfold::kernels::test
