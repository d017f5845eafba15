#include "client/cpp/rounds/fragment_members.h"

#include <utility>

#include "base/fragments.h"
#include "client/cpp/calls/utf8.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {

FragmentMembers::FragmentMembers(std::shared_ptr<Dispatcher> dispatcher, std::string name,
                                 JobOptions options)
    : dispatcher_(std::move(dispatcher)),
      name_(std::move(name)),
      options_(std::move(options)),
      first_(JobMember::Join(dispatcher_, name_, options_, news_, {})),
      members_(dispatcher_->endpoints().size()) {
  members_[0] = first_;
}

std::vector<int> FragmentMembers::contributors() const {
  const std::lock_guard lock(news_->mutex);
  return news_->contributors;
}

void FragmentMembers::Leave() {
  for (const auto& member : Joined()) member->Leave();
}

void FragmentMembers::Quit() {
  for (const auto& member : Joined()) member->Quit();
}

JobMember& FragmentMembers::Route(RoundRequest& request) {
  const std::string& fragment = request.header.fragment();
  if (fragment.empty() || options_.min_workers == 0) return *first_;
  RequireUtf8(fragment, "the fragment's name");
  if (fragment.size() > base::kMaxFragmentNameBytes) {
    FailInvalid("a fragment's name is limited to ", base::kMaxFragmentNameBytes, " bytes");
  }
  const int count = static_cast<int>(dispatcher_->endpoints().size());
  const int server = base::ServerOfFragment(fragment, count);
  request.header.set_server_index(server);
  request.header.set_server_count(count);
  if (const std::lock_guard lock(mutex_); members_[server]) return *members_[server];

  dispatcher_->RefuseInCallback();
  const std::lock_guard joining(join_mutex_);
  if (members_[server]) return *members_[server];
  // The first member then fails the call, and says why.
  if (first_->ending()) return *first_;
  auto member = JobMember::Join(dispatcher_, name_, options_, news_, {server, first_->rank()});
  const std::lock_guard lock(mutex_);
  return *(members_[server] = std::move(member));
}

std::vector<std::shared_ptr<JobMember>> FragmentMembers::Joined() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<JobMember>> joined = members_;
  std::erase(joined, nullptr);
  return joined;
}

}  // namespace fanfold::internal
