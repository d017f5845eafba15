#include "client/cpp/rounds/parted_call.h"

#include <algorithm>
#include <numeric>

#include "base/shape.h"
#include "client/cpp/calls/codec.h"
#include "client/cpp/calls/outputs.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {
namespace {

using base::PartedKind;

// Such as "float32[2,3] 'bias'".
std::string DescribeNamed(DType dtype, const Shape& shape, const std::string& name) {
  return base::Cat(DTypeName(dtype), base::FormatShape(shape),
                   name.empty() ? "" : " " + base::Quote(name));
}

void RequireSizes(const char* what, const std::vector<int64_t>& sizes, int world_size) {
  if (sizes.empty()) return;
  if (std::ssize(sizes) != world_size || std::ranges::min(sizes) < 0 ||
      std::ranges::max(sizes) > INT64_MAX / world_size)
    FailInvalid(what, " must have a number of rows for each of ", world_size, " ranks");
}

std::vector<Tensor> CutRows(const Tensor& tensor, const std::vector<int64_t>& sizes) {
  std::vector<Tensor> runs;
  runs.reserve(sizes.size());
  for (int64_t begin = 0; const int64_t size : sizes) {
    runs.push_back(tensor.Slice(begin, begin + size));
    begin += size;
  }
  return runs;
}

std::vector<Tensor> Unstack(const Tensor& tensor) {
  const Shape row(tensor.shape().begin() + 1, tensor.shape().end());
  std::vector<Tensor> rows = CutRows(tensor, std::vector<int64_t>(tensor.shape()[0], 1));
  for (Tensor& one : rows) one = one.Reshape(row);
  return rows;
}

}  // namespace

PartedCall::PartedCall(const v1::Contribution& header, RoundRequest request,
                       std::vector<Round::Item> tensors, int rank, int world_size)
    : kind_(static_cast<PartedKind>(header.kind())),
      rank_(rank),
      world_size_(world_size),
      root_(header.root()),
      request_(std::move(request)),
      tensors_(std::move(tensors)),
      parts_(base::PartsOf(kind_, rank, world_size, root_)) {
  if (root_ < 0 || root_ >= world_size)
    FailInvalid("root ", root_, " is not from 0 to ", world_size - 1);
  RequireSizes("sizes", request_.sizes, world_size);
  RequireSizes("out_sizes", request_.out_sizes, world_size);
  Outputs::Validate(request_.out, request_.out.size());
  for (const Round::Item& item : tensors_) pieces_.push_back(Split(item));
}

bool PartedCall::needs_probe() const {
  if (kind_ == PartedKind::kSend || kind_ == PartedKind::kRecv) return true;
  if (kind_ == PartedKind::kScatter) return tensors_.empty() && rank_ != root_;
  if (kind_ == PartedKind::kAllToAll) return !request_.sizes.empty() && request_.out_sizes.empty();
  return request_.uneven && !parts_.received.empty();
}

std::vector<Tensor> PartedCall::Split(const Round::Item& item) const {
  const Tensor& tensor = item.input;
  if (kind_ != PartedKind::kScatter && kind_ != PartedKind::kReduceScatter &&
      kind_ != PartedKind::kAllToAll)
    return {tensor};
  const auto refuse = [&](const auto&... why) {
    FailInvalid(DescribeNamed(tensor.dtype(), tensor.shape(), item.name), why...);
  };
  if (tensor.shape().empty()) refuse(" has no first axis to split among the ranks");
  const int64_t rows = tensor.shape()[0];
  const std::vector<int64_t>& sizes = request_.sizes;
  if (!sizes.empty()) {
    const int64_t sum = std::reduce(sizes.begin(), sizes.end());
    if (sum != rows) refuse(" has ", rows, " rows, but sizes adds up to ", sum);
    return CutRows(tensor, sizes);
  }
  if (kind_ == PartedKind::kScatter) {
    if (rows != world_size_)
      refuse(" must have one row for each of ", world_size_,
             " ranks; give sizes to scatter runs of rows");
    return Unstack(tensor);
  }
  if (rows % world_size_ != 0)
    refuse(" cannot be split evenly among ", world_size_, " ranks; give sizes");
  return CutRows(tensor, std::vector<int64_t>(world_size_, rows / world_size_));
}

size_t PartedCall::GivenIndex(size_t i) const {
  return kind_ == PartedKind::kAllToAll ? (i + world_size_ - rank_) % world_size_ : i;
}

size_t PartedCall::ReceivedIndex(size_t i) const {
  return kind_ == PartedKind::kAllToAll ? (rank_ + world_size_ - i) % world_size_ : i;
}

// Results arrive while inputs are still being sent, so an input that overlaps `out` is copied. One
// that the result of its own part replaces needs no copy, since each byte leaves first.
std::vector<Round::Item> PartedCall::Given(Memory& memory) const {
  const Outputs outputs(parts_.received.empty() ? std::vector<Tensor>() : request_.out);
  const bool reduces = kind_ == PartedKind::kReduce || kind_ == PartedKind::kReduceScatter;
  std::vector<Round::Item> items(parts_.given.size() * tensors_.size());
  for (size_t i = 0; i < parts_.given.size(); ++i) {
    const int part = parts_.given[GivenIndex(i)];
    for (size_t t = 0; t < tensors_.size(); ++t) {
      const Tensor& piece = pieces_[t][i];
      const size_t position = tensors_[t].position;
      const bool in_place = reduces && parts_.received == std::vector{part} &&
                            position < request_.out.size() &&
                            request_.out[position].bytes().data() == piece.bytes().data();
      items[GivenIndex(i) * tensors_.size() + t] = {
          .name = tensors_[t].name,
          .input = !in_place && outputs.Overlap(piece) ? memory.Copy(piece) : piece,
          .part = part};
    }
  }
  return items;
}

PartedCall::Layouts PartedCall::Predict() const {
  Layouts layouts;
  for (const std::vector<Tensor>& pieces : pieces_) {
    const Tensor& own = pieces[pieces.size() > 1 ? rank_ : 0];
    std::vector<Layout>& each =
        layouts.emplace_back(parts_.received.size(), Layout{own.dtype(), own.shape()});
    for (size_t i = 0; kind_ == PartedKind::kAllToAll && i < request_.out_sizes.size(); ++i)
      each[i].shape[0] = request_.out_sizes[i];
  }
  return layouts;
}

// A rank that only receives takes its tensors' names from the answer.
PartedCall::Layouts PartedCall::Read(const v1::RoundResult& answer) {
  const size_t parts = parts_.received.size();
  for (int i = 0; parts_.given.empty() && i < answer.tensors_size(); ++i)
    tensors_.push_back({answer.tensors(i).name(), static_cast<size_t>(i)});
  if (answer.tensors_size() != parts * tensors_.size()) FailMalformed("the wrong tensors");
  Layouts layouts(tensors_.size());
  for (size_t t = 0; t < tensors_.size(); ++t) {
    for (size_t i = 0; i < parts; ++i) {
      const v1::Tensor& tensor =
          answer.tensors(static_cast<int>(ReceivedIndex(i) * tensors_.size() + t));
      layouts[t].push_back({OrThrow(base::ParseDType(tensor.dtype())), ToVector(tensor.shape())});
    }
  }
  return layouts;
}

PartedCall::Layout PartedCall::Joined(const std::string& name,
                                      const std::vector<Layout>& layouts) const {
  Layout whole = layouts[0];
  if (kind_ == PartedKind::kGather) whole.shape.insert(whole.shape.begin(), world_size_);
  for (size_t i = 0; kind_ == PartedKind::kAllToAll && i < layouts.size(); ++i) {
    const Shape &shape = layouts[i].shape, &first = layouts[0].shape;
    if (shape.empty() ||
        !std::equal(shape.begin() + 1, shape.end(), first.begin() + 1, first.end())) {
      FailInvalid("rank ", i, " gave ", DescribeNamed(whole.dtype, shape, name),
                  " and rank 0 gave ", DescribeNamed(whole.dtype, first, name),
                  ", which may differ only along the first axis");
    }
    if (i > 0) whole.shape[0] += shape[0];
  }
  return whole;
}

std::vector<Tensor> PartedCall::Cut(const Tensor& whole, const std::vector<Layout>& layouts) const {
  if (kind_ == PartedKind::kGather) return Unstack(whole);
  if (kind_ != PartedKind::kAllToAll) return {whole};
  std::vector<int64_t> sizes;
  sizes.reserve(layouts.size());
  for (const Layout& layout : layouts) sizes.push_back(layout.shape[0]);
  return CutRows(whole, sizes);
}

// `sender` is the rank that gave the tensor, or negative if several did.
Tensor PartedCall::OutOrNew(size_t position, const std::string& name, const Layout& layout,
                            int sender, Memory& memory) const {
  if (request_.out.empty() || !request_.out[position])
    return memory.Allocate(layout.dtype, layout.shape);
  const Tensor& out = request_.out[position];
  if (sender >= 0 && (out.dtype() != layout.dtype || out.shape() != layout.shape)) {
    FailInvalid("out is ", DescribeNamed(out.dtype(), out.shape(), ""), ", but rank ", sender,
                " gave ", DescribeNamed(layout.dtype, layout.shape, name));
  }
  RequireFit(out, layout.dtype, layout.shape);
  return out;
}

std::vector<Round::Item> PartedCall::Plan(const v1::RoundResult* answer, Memory& memory,
                                          Result& result) {
  if (parts_.received.empty()) return {};
  const Layouts layouts = answer != nullptr ? Read(*answer) : Predict();
  const size_t count = tensors_.size(), parts = parts_.received.size();
  const size_t results = request_.uneven ? count * parts : count;
  Outputs::Validate(request_.out, results);
  result.outputs.resize(results);
  if (count != 1 || !tensors_[0].name.empty()) result.names.resize(results);
  const int sender = kind_ == PartedKind::kRecv      ? answer->peer()
                     : kind_ == PartedKind::kScatter ? root_
                                                     : -1;

  std::vector<std::vector<Round::Item>> received(parts);
  for (size_t t = 0; t < count; ++t) {
    const std::string& name = tensors_[t].name;
    const Layout& own = layouts[t][0];
    if (kind_ == PartedKind::kScatter && !request_.sizes.empty() &&
        (own.shape.empty() || own.shape[0] != request_.sizes[rank_])) {
      FailInvalid("sizes has ", request_.sizes[rank_], " rows for rank ", rank_, ", but what rank ",
                  root_, " gave it is ", DescribeNamed(own.dtype, own.shape, name));
    }
    const size_t first =
        answer != nullptr && t < answer->ties_size() ? answer->ties(static_cast<int>(t)) : t;
    const auto add = [&](size_t position, const Layout& layout, int from) {
      if (!result.names.empty()) result.names[position] = name;
      const bool has_out = !request_.out.empty() && request_.out[position];
      if (first < t && !has_out) return result.outputs[position] = result.outputs[first];
      return result.outputs[position] = OutOrNew(position, name, layout, from, memory);
    };
    std::vector<Tensor> pieces;
    for (size_t i = 0; request_.uneven && i < parts; ++i)
      pieces.push_back(add(i * count + tensors_[t].position, layouts[t][i], static_cast<int>(i)));
    if (!request_.uneven)
      pieces = Cut(add(tensors_[t].position, Joined(name, layouts[t]), sender), layouts[t]);
    if (first < t) {
      tied_copies_.emplace_back(result.outputs[first], pieces[0]);
      continue;
    }
    for (size_t i = 0; i < parts; ++i) {
      const size_t index = ReceivedIndex(i);
      received[index].push_back(
          {.name = name, .output = pieces[i], .part = parts_.received[index]});
    }
  }
  std::vector<Round::Item> items;
  for (std::vector<Round::Item>& part : received)
    std::ranges::move(part, std::back_inserter(items));
  return items;
}

void PartedCall::CopyTiedResults() const {
  for (const auto& [from, to] : tied_copies_) {
    if (from.bytes().data() != to.bytes().data())
      std::copy_n(from.bytes().data(), std::min(from.bytes().size(), to.bytes().size()),
                  to.bytes().data());
  }
}

}  // namespace fanfold::internal
