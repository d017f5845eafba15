// The client of a Fanfold server. This header includes the rest of the API.
//
//   fanfold::Client client("127.0.0.1:50051");
//   fanfold::Tensor y = client.Run("add", {x, b}, {{"activation", "relu"}});

#ifndef FANFOLD_CLIENT_H_
#define FANFOLD_CLIENT_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fanfold/dtype.h"
#include "fanfold/error.h"
#include "fanfold/job.h"
#include "fanfold/operand.h"
#include "fanfold/program.h"
#include "fanfold/reports.h"
#include "fanfold/result.h"
#include "fanfold/tensor.h"

namespace fanfold {

namespace internal {
struct ClientWithoutInfo;
}  // namespace internal

struct ClientOptions {
  // Separates resident names and jobs. Only a scoped token keeps a client out of the others.
  std::string name_space = {};

  // How long a host may stay silent while the client connects. A refusal fails at once.
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(5);

  // How long a call that is safe to repeat keeps trying while no server is there.
  std::chrono::milliseconds retry_window = {};

  // Whether large tensors pass through shared memory to and from a unix: target.
  bool shared_memory = true;

  // Whether calls that are ready together go in one message.
  bool pack_calls = true;

  // A bearer token for a server that has --token-file.
  std::string token = {};

  // Any of these four turns TLS on for TCP targets, as grpcs:// does; unix: never uses it. They are
  // the paths of PEM files with the CAs to trust, by default the system's, and with this client's
  // certificate and key; and the name to expect in a server's certificate, by default its host.
  std::string tls_ca = {};
  std::string tls_cert = {};
  std::string tls_key = {};
  std::string tls_server_name = {};
};

struct CallOptions {
  // After this long the call fails with kDeadlineExceeded. By default there is no limit.
  std::optional<std::chrono::nanoseconds> timeout = {};

  // Where to write the results, in order; Tensor() leaves one to the client. Each must match its
  // result in dtype and shape, and may overlap an input. After a failure the contents are
  // undefined.
  std::vector<Tensor> out = {};

  // The version that each of these resident tensors must have, or 0 if it must not exist.
  // Otherwise the call fails with kFailedPrecondition.
  std::map<std::string, uint64_t> if_version = {};

  // Gets the size of each piece of the call's large tensors, as it leaves for the server. It runs
  // on any thread, and must not block. A call that is repeated sends its pieces again.
  std::function<void(size_t bytes)> on_upload = {};
};

struct ListJobsOptions {
  // Whether to add the jobs that have weights and no workers, and to fill in JobInfo::history.
  bool idle = false;
  bool history = false;
  std::optional<std::chrono::nanoseconds> timeout = {};
};

struct AbortOptions {
  // Whether to delete the weights, optimizer state and step that the job keeps on the server.
  bool remove_weights = false;
  std::optional<std::chrono::nanoseconds> timeout = {};
};

// A program's inputs, by name.
using Inputs = std::map<std::string, Operand>;

// Any number of threads may use one client. Every failure throws Error.
//
// The client reconnects by itself. It repeats a call that a lost connection cut off, unless the
// call writes a resident tensor or overwrites its own input: that fails with kUnavailable.
class Client {
 public:
  // Connects to "HOST:PORT", "grpcs://HOST:PORT" or "unix:PATH", or to several of them separated by
  // commas. Calls that involve a resident tensor go to the first, and the others to any. Throws
  // kUnavailable if no server answers, and kUnauthenticated if one refuses the token.
  explicit Client(const std::string& targets, ClientOptions options = {});
  explicit Client(const std::vector<std::string>& targets, ClientOptions options = {});

  Client(Client&& other) noexcept = default;
  Client& operator=(Client&& other) noexcept;

  // Unfinished calls fail with kCancelled, as do all later rounds of its jobs. Tensors and futures
  // may outlive the client.
  ~Client();

  Result Run(std::string op, std::vector<Operand> operands, Attributes attributes = {},
             CallOptions options = {});
  Result Run(const Program& program, Inputs inputs = {}, CallOptions options = {});

  // The gradient of `op` with respect to each operand, or Tensor() where there is none. `upstream`
  // broadcasts to the shape of op's result, and is ones by default.
  Result Grad(std::string op, std::vector<Operand> operands,
              std::optional<Operand> upstream = std::nullopt, Attributes attributes = {},
              CallOptions options = {});

  // As Run and Grad, without waiting. Leave the operands' elements as they are until the future is
  // done. A mistake that the client can detect by itself is thrown here, and any other by the
  // future.
  Future Submit(std::string op, std::vector<Operand> operands, Attributes attributes = {},
                CallOptions options = {});
  Future Submit(const Program& program, Inputs inputs = {}, CallOptions options = {});
  Future SubmitGrad(std::string op, std::vector<Operand> operands,
                    std::optional<Operand> upstream = std::nullopt, Attributes attributes = {},
                    CallOptions options = {});

  // Compiles a program without running it. The elements of large inputs are not read.
  Explanation Explain(const Program& program, Inputs inputs = {}, CallOptions options = {});

  // Zeroed memory that a server at a unix: target reads and writes in place, as it does any slice
  // of it. Throws kFailedPrecondition if the client has no such target.
  Tensor SharedEmpty(DType dtype, Shape shape);

  Resident Put(std::string name, Operand value, CallOptions options = {});

  // Returns the tensor that the name holds afterwards, and whether this call stored it.
  std::pair<Resident, bool> PutIfAbsent(std::string name, Operand value, CallOptions options = {});

  // As Put and PutIfAbsent, of zeros that the server makes, such as an optimizer's state.
  Resident PutZeros(std::string name, DType dtype, Shape shape, CallOptions options = {});
  std::pair<Resident, bool> PutZerosIfAbsent(std::string name, DType dtype, Shape shape,
                                             CallOptions options = {});

  // Puts each tensor under its name, in order. A failure names the tensor, and leaves the earlier
  // ones stored. `timeout` bounds the whole call. These two take no `out` or `if_version`.
  std::vector<Resident> PutAll(const Tensors& tensors, const CallOptions& options = {});
  std::vector<std::pair<Resident, bool>> PutAllIfAbsent(const Tensors& tensors,
                                                        const CallOptions& options = {});

  Tensor Get(std::string name, CallOptions options = {});
  std::pair<Tensor, uint64_t> GetWithVersion(std::string name, CallOptions options = {});
  void Delete(std::string name, CallOptions options = {});

  // These four ask the first target, and take only `timeout` from their options.

  // The namespace's tensors, sorted by name.
  std::vector<Resident> List(const CallOptions& options = {});

  // Returns once a snapshot of all namespaces is durable.
  CheckpointInfo Checkpoint(const CallOptions& options = {});

  // To learn ServerInfo::path, it waits for the first lanes to open, for up to 2 s.
  ServerInfo Info(const CallOptions& options = {});

  // True if the server is serving, and false if it is draining.
  bool Health(const CallOptions& options = {});

  // Returns without waiting for the other workers. A strict job stripes its rounds over all of the
  // client's targets, which every rank must list alike. An elastic job spreads its fragments over
  // them, and uses the first for all else.
  Job Join(const std::string& name, const JobOptions& options);

  // The namespace's jobs on each target in turn. Jobs takes only `timeout` from its options.
  std::vector<JobInfo> Jobs(const CallOptions& options = {});
  std::vector<JobInfo> ListJobs(const ListJobsOptions& options);

  // Ends a job on every target that can be reached; its rounds fail with kAborted. Then throws for
  // any other target, or kNotFound if none had the job.
  void Abort(const std::string& job, const AbortOptions& options = {});

 private:
  friend struct internal::ClientWithoutInfo;
  Client() = default;

  std::shared_ptr<internal::Dispatcher> dispatcher_;
};

}  // namespace fanfold

#endif  // FANFOLD_CLIENT_H_
