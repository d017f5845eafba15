// Trains a 784-128-10 classifier on Fashion-MNIST with no framework. The weights and Adam's state
// stay on the server. Each step is one call, which sends a batch and returns the loss.
//
//   fanfold-example-train [TARGET] [--epochs N] [--data DIR] [--json]

#include <fanfold/client.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "fashion_mnist.h"

namespace {

using fanfold::DType;
using fanfold::Resident;
using fanfold::Tensor;
using fanfold::Value;
using fashion_mnist::kClasses;
using fashion_mnist::kPixels;

constexpr int64_t kHidden = 128;
constexpr int64_t kBatch = 256;
constexpr double kLearningRate = 0.004;

struct Flags {
  std::string target = "127.0.0.1:50051";
  std::string data = fashion_mnist::kDebianDirectory;
  int epochs = 4;
  bool json = false;
};

// Stores a parameter as NAME, and Adam's state as NAME.m, NAME.v and NAME.step.
void PutParameter(fanfold::Client& client, const std::string& name, const fanfold::Shape& shape,
                  std::mt19937& random) {
  const Tensor zeros = Tensor::Zeros(DType::kFloat32, shape);
  const Tensor initial = zeros.Clone();
  if (shape.size() == 2) {
    std::normal_distribution<float> normal(0, std::sqrt(2.0F / shape[0]));
    for (float& weight : initial.values<float>()) weight = normal(random);
  }
  client.Put(name, initial);
  client.Put(name + ".m", zeros);
  client.Put(name + ".v", zeros);
  client.Put(name + ".step", Tensor::Zeros(DType::kInt64, {}));
}

// The network, from the input "images" to the logits.
struct Model {
  fanfold::Program p;
  Value w1 = p.Input("w1"), b1 = p.Input("b1"), w2 = p.Input("w2"), b2 = p.Input("b2");
  Value x = p.Op("cast", {p.Input("images")}, {{"dtype", DType::kFloat32}}) * (1.0 / 255);
  Value hidden = p.Op("relu", {p.Op("matmul", {x, w1}) + b1});
  Value logits = p.Op("matmul", {hidden, w2}) + b2;

  std::vector<Value> parameters() const { return {w1, b1, w2, b2}; }

  fanfold::Inputs InputsFor(const fashion_mnist::Set& set) const {
    fanfold::Inputs inputs = {{"images", set.images}, {"labels", set.labels}};
    for (const Value& w : parameters()) inputs.emplace(w.name(), Resident{w.name()});
    return inputs;
  }
};

// Adds the loss and an Adam step for each parameter. Returns those steps.
std::vector<Value> AddTraining(Model& model) {
  fanfold::Program& p = model.p;
  const Value truth =
      p.Op("one_hot", {p.Input("labels")}, {{"depth", kClasses}, {"dtype", DType::kFloat32}});
  const Value log_odds = p.Op("log_softmax", {model.logits}, {{"axis", -1}});
  const Value loss = -p.Op("mean", {p.Op("sum", {truth * log_odds}, {{"axes", {1}}})});
  p.Output("loss", loss);

  const std::vector<Value> parameters = model.parameters();
  const std::vector<Value> gradients = p.Grad(loss, parameters);
  std::vector<Value> steps;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const std::string& name = parameters[i].name();
    steps.push_back(p.Op("apply_adam", {parameters[i], gradients[i], Resident{name + ".m"},
                                        Resident{name + ".v"}, Resident{name + ".step"}}));
  }
  return steps;
}

double Accuracy(fanfold::Client& client, const fashion_mnist::Set& set) {
  Model model;
  fanfold::Program& p = model.p;
  const Value guesses = p.Op("argmax", {model.logits}, {{"axis", -1}});
  const Value labels = p.Op("cast", {p.Input("labels")}, {{"dtype", DType::kInt64}});
  const Value right =
      p.Op("cast", {p.Op("equal", {guesses, labels})}, {{"dtype", DType::kFloat64}});
  p.Output("accuracy", p.Op("mean", {right}));
  return client.Run(p, model.InputsFor(set))["accuracy"].values<double>()[0];
}

void FillBatch(const fashion_mnist::Set& from, const int64_t* rows,
               const fashion_mnist::Set& batch) {
  for (int64_t i = 0; i < kBatch; ++i) {
    std::copy_n(&from.images.bytes()[rows[i] * kPixels], kPixels,
                &batch.images.bytes()[i * kPixels]);
    batch.labels.values<int32_t>()[i] = from.labels.values<int32_t>()[rows[i]];
  }
}

// Returns how long each step's call took, in microseconds.
std::vector<double> Train(fanfold::Client& client, const fashion_mnist::Set& set, int epochs,
                          std::mt19937& random) {
  Model model;
  const std::vector<Value> adam_steps = AddTraining(model);
  const fashion_mnist::Set batch{Tensor::Empty(DType::kUInt8, {kBatch, kPixels}),
                                 Tensor::Empty(DType::kInt32, {kBatch})};
  const fanfold::Inputs inputs = model.InputsFor(batch);
  std::vector<int64_t> order(set.labels.size());
  std::iota(order.begin(), order.end(), 0);
  const int steps = static_cast<int>(order.size() / kBatch);
  if (steps == 0) throw std::runtime_error("the training set is smaller than one batch");

  const bool terminal = isatty(STDERR_FILENO) != 0;
  std::vector<double> times;
  for (int epoch = 1; epoch <= epochs; ++epoch) {
    std::ranges::shuffle(order, random);
    double total_loss = 0;
    for (int step = 1; step <= steps; ++step) {
      FillBatch(set, &order[(step - 1) * kBatch], batch);
      const double lr = kLearningRate * (1 - static_cast<double>(times.size()) / epochs / steps);
      for (const Value& adam : adam_steps) model.p.SetAttribute(adam, {"lr", lr});

      const auto start = std::chrono::steady_clock::now();
      total_loss += client.Run(model.p, inputs)["loss"].values<float>()[0];
      const auto took = std::chrono::steady_clock::now() - start;
      times.push_back(std::chrono::duration<double, std::micro>(took).count());

      if (step == steps || (terminal && step % 16 == 0)) {
        std::fprintf(stderr, "  epoch %d of %d, step %3d of %d, loss %.4f%c", epoch, epochs, step,
                     steps, total_loss / step, step == steps ? '\n' : '\r');
      }
    }
  }
  return times;
}

std::optional<Flags> ParseFlags(int argc, char** argv) {
  Flags flags;
  for (int i = 1; i < argc; ++i) {
    const std::string argument = argv[i];
    if (argument == "--json") {
      flags.json = true;
    } else if (argument == "--epochs" && i + 1 < argc) {
      flags.epochs = std::atoi(argv[++i]);
    } else if (argument == "--data" && i + 1 < argc) {
      flags.data = argv[++i];
    } else if (argument.starts_with('-')) {
      return std::nullopt;
    } else {
      flags.target = argument;
    }
  }
  return flags.epochs > 0 ? std::optional(flags) : std::nullopt;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::optional<Flags> flags = ParseFlags(argc, argv);
  if (!flags) {
    std::fprintf(stderr, "usage: %s [TARGET] [--epochs N] [--data DIR] [--json]\n", argv[0]);
    return 2;
  }
  // A namespace of its own lets several runs share a server.
  fanfold::Client client(flags->target,
                         {.name_space = "example-" + std::to_string(std::random_device()())});
  const fashion_mnist::Set training = fashion_mnist::Load(flags->data, "train");
  const fashion_mnist::Set test = fashion_mnist::Load(flags->data, "t10k");

  std::fprintf(stderr, "Training a 784-128-10 classifier on Fashion-MNIST, one call a step\n");
  std::mt19937 random;
  PutParameter(client, "w1", {kPixels, kHidden}, random);
  PutParameter(client, "b1", {kHidden}, random);
  PutParameter(client, "w2", {kHidden, kClasses}, random);
  PutParameter(client, "b2", {kClasses}, random);
  std::vector<double> times = Train(client, training, flags->epochs, random);
  const double accuracy = Accuracy(client, test);
  for (const Resident& tensor : client.List()) client.Delete(tensor.name);

  std::ranges::sort(times);
  const double median = times[times.size() / 2];
  const double mean = std::reduce(times.begin(), times.end()) / times.size();
  if (flags->json) {
    std::printf(R"({"test_accuracy":%.4f,"steps":%zu,"batch_size":%d,)", accuracy, times.size(),
                int{kBatch});
    std::printf("\"median_step_us\":%.1f,\"mean_step_us\":%.1f}\n", median, mean);
  } else {
    std::printf("  test accuracy    %.2f%%\n", 100 * accuracy);
    std::printf("  step time        %.2f ms mean, %.2f ms median, at batch %d\n", mean / 1000,
                median / 1000, int{kBatch});
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
