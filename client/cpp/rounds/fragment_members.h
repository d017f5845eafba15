// A worker's members of one job: one for the first server, and one for each with a fragment.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_FRAGMENT_MEMBERS_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_FRAGMENT_MEMBERS_H_

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/rounds/job_member.h"

namespace fanfold::internal {

// Thread-safe. A server is joined at the first call for one of its fragments.
class FragmentMembers {
 public:
  // Joins as JobMember::Join does.
  FragmentMembers(std::shared_ptr<Dispatcher> dispatcher, std::string name, JobOptions options);

  const JobMember& first() const { return *first_; }
  std::vector<int> contributors() const;

  // As in JobMember, on the server of the request's fragment.
  Result Perform(RoundRequest request) { return Route(request).Perform(std::move(request)); }
  Future Submit(RoundRequest request) { return Route(request).Submit(std::move(request)); }

  void Leave();
  void Quit();

 private:
  // Writes the fragment's place into the request. Throws Error if its server cannot be joined.
  JobMember& Route(RoundRequest& request);
  std::vector<std::shared_ptr<JobMember>> Joined() const;

  const std::shared_ptr<Dispatcher> dispatcher_;
  const std::string name_;
  const JobOptions options_;
  const std::shared_ptr<JobNews> news_ = std::make_shared<JobNews>();
  const std::shared_ptr<JobMember> first_;

  // Held while joining, which waits for the poller. So the poller never takes it.
  std::mutex join_mutex_;
  mutable std::mutex mutex_;
  // By server. An entry is null until that server is joined, and then never changes.
  std::vector<std::shared_ptr<JobMember>> members_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_FRAGMENT_MEMBERS_H_
