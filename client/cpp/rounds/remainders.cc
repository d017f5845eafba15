#include "client/cpp/rounds/remainders.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace fanfold::internal {
namespace {

bool IsEncoded(const Round::Item& item) { return item.compression != base::Compression::kNone; }

// Each text follows its length, so that no two rounds that differ have the same key.
std::string KeyOf(const Round& round, const std::string& feedback, bool with_shapes) {
  std::string key = absl::StrCat(feedback.size(), ":", feedback);
  for (const Round::Item& item : round.items) {
    absl::StrAppend(&key, item.name.size(), ":", item.name, static_cast<int>(item.input.dtype()));
    absl::StrAppend(&key, "[", with_shapes ? absl::StrJoin(item.input.shape(), ",") : "", "]");
  }
  return key;
}

}  // namespace

std::optional<std::string> Remainders::Claim(RoundId id, const Round& round) {
  if (!round.feedback) return std::nullopt;
  const bool step = round.header.kind() == v1::Contribution::KIND_STEP;
  if (!step && (round.header.weight() == 0 || std::ranges::none_of(round.items, IsEncoded))) {
    return std::nullopt;
  }
  const std::shared_ptr<Entry> entry =
      step ? EntryOfSteps(round.header.fragment()) : EntryOf(round, *round.feedback);
  entry->line.push_back(id);
  claims_.emplace(id, entry);
  return step ? std::nullopt : WarningAbout(*entry);
}

std::shared_ptr<Remainders::Entry> Remainders::EntryOf(const Round& round,
                                                       const std::string& feedback) {
  std::string key = KeyOf(round, feedback, /*with_shapes=*/true);
  if (const auto found = by_key_.find(key); found != by_key_.end()) {
    all_reduces_.splice(all_reduces_.begin(), all_reduces_, found->second);
    all_reduces_.front().second->reused = true;
  } else {
    if (all_reduces_.size() == kMaxKeys) {
      by_key_.erase(all_reduces_.back().first);
      all_reduces_.pop_back();
    }
    all_reduces_.emplace_front(std::move(key), std::make_shared<Entry>());
    all_reduces_.front().second->family = KeyOf(round, feedback, /*with_shapes=*/false);
    by_key_.emplace(all_reduces_.front().first, all_reduces_.begin());
  }
  return all_reduces_.front().second;
}

std::shared_ptr<Remainders::Entry> Remainders::EntryOfSteps(const std::string& fragment) {
  std::shared_ptr<Entry>& entry = steps_[fragment];
  if (!entry) entry = std::make_shared<Entry>();
  return entry;
}

std::optional<std::string> Remainders::WarningAbout(const Entry& entry) {
  if (warned_ || entry.reused) return std::nullopt;
  const auto shapes = std::ranges::count_if(all_reduces_, [&](const auto& other) {
    return !other.second->reused && other.second->family == entry.family;
  });
  if (shapes < kShapesToWarnAt) return std::nullopt;
  warned_ = true;
  return absl::StrCat("compressed all-reduces have had ", shapes,
                      " shapes that no later call has had again, and the job keeps a float32 "
                      "remainder for each, up to ",
                      kMaxKeys,
                      "; where shapes keep changing, pass .feedback = std::nullopt (feedback=False "
                      "in Python)");
}

bool Remainders::IsFree(RoundId id) const {
  const auto claim = claims_.find(id);
  return claim == claims_.end() || claim->second->line.front() == id;
}

void Remainders::Lend(RoundId id, Round& round, bool in_place, Memory& memory) {
  const auto claim = claims_.find(id);
  if (claim == claims_.end()) return;
  const auto& kept = claim->second->by_name;
  for (Round::Item& item : round.items) {
    if (!IsEncoded(item) || item.next_remainder) continue;
    const Shape& shape = item.input.shape();
    const auto found = kept.find(item.name);
    if (found != kept.end() && found->second.shape() == shape) item.remainder = found->second;
    // The server does not read a tensor of weight 0, so encoding it loses nothing.
    if (round.header.weight() == 0) continue;
    item.next_remainder =
        in_place && item.remainder ? item.remainder : memory.Allocate(DType::kFloat32, shape);
  }
}

void Remainders::Release(RoundId id, const Round& round, bool succeeded,
                         std::optional<RoundId> counted) {
  const auto claim = claims_.extract(id);
  if (claim.empty()) return;
  Entry& entry = *claim.mapped();
  entry.line.erase(std::ranges::find(entry.line, id));
  auto& unsettled = entry.unsettled;
  for (const Round::Item& item : round.items) {
    if (item.next_remainder) unsettled[id][item.name] = item.next_remainder;
  }
  if (!unsettled.contains(id)) return;
  if (!succeeded) {
    if (unsettled.size() > 2) unsettled.erase(std::next(unsettled.begin()));
  } else if (counted && unsettled.contains(*counted)) {
    for (const auto& [name, remainder] : unsettled[*counted]) entry.by_name[name] = remainder;
    unsettled.clear();
  } else {
    unsettled.erase(id);
  }
}

}  // namespace fanfold::internal
