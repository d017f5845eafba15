// The collectives that combine all ranks' tensors with an op. They differ in who gets the result.

#include "base/status.h"
#include "server/rounds/collectives/collective.h"

namespace fanfold::server {
namespace {

class Reduction : public Collective {
 public:
  absl::Status Route(SliceRouter& router) const final {
    const ReduceOp op = router.giver(0).op;
    const NamedTensor& item = router.item();
    const DType dtype = item.tensor.dtype;
    const auto reduce = [&](int64_t start, const Bytes& out) {
      std::vector<Arithmetic::Term> terms;
      terms.reserve(router.giver_count());
      for (int i = 0; i < router.giver_count(); ++i)
        terms.push_back({router.input(i).Subrange(start, out.size).data, router.giver(i).weight});
      if (item.encoding != nullptr) {
        const int64_t count = item.ElementsIn(router.slice().offset + start, out.size);
        return Arithmetic::ReduceEncoded(op, item.encoding->format, count, terms, out.data);
      }
      return router.arithmetic().Reduce(op, dtype, out.size / ElementBytes(dtype), std::move(terms),
                                        out.data);
    };
    return router.Compute(reduce);
  }

 protected:
  absl::Status TakeArguments(const Arguments& arguments, int /*world_size*/,
                             Contribution& contribution) const override {
    FANFOLD_ASSIGN_OR_RETURN(contribution.op, ParseReduceOp(arguments.op));
    return absl::OkStatus();
  }
};

class AllReduceCollective final : public Reduction {
  RoundKind kind() const override { return kAllReduce; }
};

class ReduceCollective final : public Reduction {
  RoundKind kind() const override { return {8, "reduce"}; }

  absl::Status TakeArguments(const Arguments& arguments, int world_size,
                             Contribution& contribution) const override {
    FANFOLD_RETURN_IF_ERROR(TakeRoot(arguments.root, world_size, contribution));
    return Reduction::TakeArguments(arguments, world_size, contribution);
  }
};

class ReduceScatterCollective final : public Reduction {
  RoundKind kind() const override { return {11, "reduce_scatter"}; }

  std::string DescribePart(int part, int /*world_size*/) const override {
    return base::Cat("the part for rank ", part);
  }
};

}  // namespace

const Collective& AllReduce() {
  static const AllReduceCollective collective;
  return collective;
}

const Collective& Reduce() {
  static const ReduceCollective collective;
  return collective;
}

const Collective& ReduceScatter() {
  static const ReduceScatterCollective collective;
  return collective;
}

}  // namespace fanfold::server
