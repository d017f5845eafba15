#include "server/transport/mixed_source.h"

#include <algorithm>

namespace fanfold::server {
namespace {

using Sources = std::vector<std::shared_ptr<SliceSource>>;

class MixedSource final : public SliceSource {
 public:
  MixedSource(Sources by_item, Sources distinct)
      : by_item_(std::move(by_item)), distinct_(std::move(distinct)) {}

  void Open(const Receiver& receiver) override {
    for (const auto& source : distinct_) source->Open(receiver);
  }

  int64_t ArrivedBytes(const Slice& next) const override {
    return by_item_[next.item]->ArrivedBytes(next);
  }
  Bytes Take(const Slice& slice) override { return by_item_[slice.item]->Take(slice); }
  void Release(const Slice& slice) override { by_item_[slice.item]->Release(slice); }
  bool IsBorrowed(size_t item) const override { return by_item_[item]->IsBorrowed(item); }
  bool IsCutOff(const Slice& next) const override { return by_item_[next.item]->IsCutOff(next); }
  kernels::Buffer WholeTensor(size_t item) const override {
    return by_item_[item]->WholeTensor(item);
  }

  int64_t owed_bytes() const override { return Sum(&SliceSource::owed_bytes); }
  int64_t peak_bytes() const override { return Sum(&SliceSource::peak_bytes); }

 private:
  int64_t Sum(int64_t (SliceSource::*count)() const) const {
    int64_t sum = 0;
    for (const auto& source : distinct_) sum += (*source.*count)();
    return sum;
  }

  const Sources by_item_, distinct_;
};

}  // namespace

std::shared_ptr<SliceSource> CombineSources(Sources by_item) {
  Sources distinct;
  for (const auto& source : by_item) {
    if (std::ranges::find(distinct, source) == distinct.end()) distinct.push_back(source);
  }
  if (distinct.size() == 1) return distinct[0];
  return std::make_shared<MixedSource>(std::move(by_item), std::move(distinct));
}

}  // namespace fanfold::server
