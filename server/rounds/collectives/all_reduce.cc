// All-reduce: every rank gets the sum, mean, minimum or maximum of all ranks' tensors.

#include "base/status.h"
#include "server/rounds/collectives/collective.h"

namespace fanfold::server {
namespace {

class AllReduceCollective final : public Collective {
 public:
  RoundKind kind() const override { return kAllReduce; }

  absl::Status Validate(const Arguments& arguments, int /*world_size*/,
                        Contribution& contribution) const override {
    FANFOLD_ASSIGN_OR_RETURN(contribution.op, ParseReduceOp(arguments.op));
    return absl::OkStatus();
  }

  absl::Status Route(SliceRouter& router) const override {
    const ReduceOp op = router.contribution(0).op;
    const NamedTensor& item = router.contribution(0).items[router.slice().item];
    const DType dtype = item.tensor.dtype;
    const auto reduce = [&](int64_t start, const Bytes& out) {
      std::vector<Arithmetic::Term> terms;
      terms.reserve(router.world_size());
      for (int rank = 0; rank < router.world_size(); ++rank) {
        terms.push_back(
            {router.input(rank).Subrange(start, out.size).data, router.contribution(rank).weight});
      }
      if (item.encoding != nullptr) {
        const int64_t count = item.ElementsIn(router.slice().offset + start, out.size);
        return Arithmetic::ReduceEncoded(op, item.encoding->format, count, terms, out.data);
      }
      return router.arithmetic().Reduce(op, dtype, out.size / ElementBytes(dtype), std::move(terms),
                                        out.data);
    };
    return router.Compute(SliceRouter::kEveryRank, router.slice().offset, reduce);
  }
};

}  // namespace

const Collective& AllReduce() {
  static const AllReduceCollective collective;
  return collective;
}

}  // namespace fanfold::server
