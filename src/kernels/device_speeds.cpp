#include "kernels/device_speeds.h"

#include "base/stopwatch.h"
#include "kernels/offload_buffer.h"
#include "kernels/quantization.h"

namespace rollmesh::kernels {
namespace {

constexpr int64_t head_size = 64;
constexpr int64_t vocabulary = 32768;
constexpr int64_t narrow_tokens = 16;

// Times each kind of kernel on constant inputs, and fills in its fields of `DeviceSpeeds`.
class SpeedBenchmark {
  // Calls `work` once to warm up, then repeatedly for at least `seconds`, and returns the calls per
  // second. `work` returns a result tensor, which is read to synchronise with the device. A GPU is
  // synchronised only once per burst of calls, since a real pass also queues many kernels at a
  // time.
  template <class Work>
  [[nodiscard]] double calls_per_second(double seconds, const Work& work) const {
    const auto synchronize = [](const Tensor& result) {
      std::ignore = result.flatten()[0].item<double>();
    };
    const int64_t burst = kernels_.is_on_host() ? 1 : 16;
    synchronize(work());
    const Stopwatch watch;
    int64_t runs = 0;
    for (; runs == 0 || watch.seconds() < seconds; runs += burst) {
      for (int64_t run = 1; run < burst; ++run) std::ignore = work();
      synchronize(work());
    }
    return real(runs) / watch.seconds();
  }

 public:
  SpeedBenchmark(const Kernels& kernels, bool bfloat16)
      : kernels_(kernels),
        dtype_(bfloat16 ? at::kBFloat16 : at::kFloat),
        scale_(kernels.is_on_host() ? 1 : 4) {}

  void measure_linear(DeviceSpeeds& speeds) const {
    // The benchmark cycles through enough matrices to overflow the caches, as a model's weights do.
    constexpr int64_t matrices = 12;
    const int64_t inputs = 768 * scale_;
    const int64_t outputs = 2048 * scale_;
    const Tensor grad = filled({outputs, inputs});
    std::vector<WeightAndBias> layers;
    for (int64_t index = 0; index < matrices * 4 / static_cast<int64_t>(c10::elementSize(dtype_));
         ++index) {
      layers.push_back({{.value = filled({outputs, inputs}, dtype_), .grad = grad}});
    }
    std::size_t calls = 0;
    const auto next_layer = [&]() -> const WeightAndBias& {
      return layers[calls++ % layers.size()];
    };
    const auto multiply = [&](const Tensor& x) {
      return kernels_.fused_linear(x, next_layer(), {.may_round = true});
    };
    const auto forward = [&](int64_t tokens) {
      const Tensor x = activations({tokens, inputs});
      return calls_per_second(0.25, [&] { return multiply(x); });
    };
    const double size = real(inputs * outputs);
    const int64_t tokens = std::min<int64_t>(kernels_.efficient_tokens(), 192 * scale_ * scale_);
    const Tensor x = activations({tokens, inputs});
    // Each weight takes 2 FLOPs per token in the forward pass, and 4 in the backward pass.
    speeds.flops = 6 * size * real(tokens) * calls_per_second(0.6, [&] {
                     const Tensor y = multiply(x);
                     return kernels_.linear_backward(y, x, next_layer());
                   });
    speeds.narrow_flops = 2 * size * narrow_tokens * forward(narrow_tokens);
    speeds.bandwidth = size * static_cast<double>(c10::elementSize(dtype_)) * forward(1);
    speeds.wide_tokens = real(tokens);
    speeds.narrow_tokens = narrow_tokens;
    speeds.inputs = real(inputs);
    speeds.outputs = real(outputs);
  }

  // Needs the shapes that `measure_linear` has filled in.
  void measure_quantized(DeviceSpeeds& speeds) const {
    const auto inputs = static_cast<int64_t>(speeds.inputs);
    const Tensor x = activations({static_cast<int64_t>(speeds.wide_tokens), inputs});
    const Tensor values = filled({static_cast<int64_t>(speeds.outputs), inputs}, dtype_);
    const auto forward = [&](Parameter weight) {
      weight.dequantized_dtype = dtype_;
      return calls_per_second(
          0.1, [&] { return kernels_.fused_linear(x, {weight}, {.may_round = true}); });
    };
    const double unquantized = forward({.value = values});
    speeds.int8_speedup = forward(quantize(values, Quantization::int8)) / unquantized;
    speeds.int4_speedup = forward(quantize(values, Quantization::int4)) / unquantized;
  }

  void measure_attention(DeviceSpeeds& speeds) const {
    constexpr int64_t sequences = 8;
    const int64_t length = 128 * scale_;
    const int64_t heads = 8 * scale_;
    const KeyValues kv = {filled({heads / 2, sequences * length, head_size}, dtype_),
                          filled({heads / 2, sequences * length, head_size}, dtype_)};
    std::vector<Segment> prefill;
    std::vector<Segment> decode;
    for (int64_t index = 0; index < sequences; ++index) {
      const Range slots = {index * length, length};
      prefill.push_back({slots, {slots}});
      decode.push_back({{index, 1}, {slots}});
    }
    const AttentionMetadata whole = kernels_.plan_attention(prefill);
    const AttentionMetadata step = kernels_.plan_attention(decode);
    const Tensor queries = activations({sequences * length, heads, head_size});
    const double decode_step_flops = 4 * real(sequences * length * heads * head_size);
    // The backward pass counts as 2.5 forward passes, and the causal mask halves the work.
    speeds.attention_flops =
        3.5 * decode_step_flops * real(length) / 2 * calls_per_second(0.2, [&] {
          const Tensor output = kernels_.attention(queries, kv, whole, {});
          return kernels_.attention_backward(output, output, queries, kv, whole, {}).queries;
        });
    speeds.decoding_flops =
        decode_step_flops * calls_per_second(0.1, [&] {
          return kernels_.attention(queries.narrow(0, 0, sequences), kv, step, {});
        });
  }

  void measure_logits_and_optimizer(DeviceSpeeds& speeds) const {
    const int64_t tokens = 64 * scale_;
    const Tensor logits = filled({tokens, vocabulary});
    const Tensor ids = kernels_.upload(std::vector<int64_t>(tokens));
    speeds.logits = real(tokens * vocabulary) * calls_per_second(0.1, [&] {
                      const TokenScores scores =
                          kernels_.log_probs(logits, 1, ids, /*with_entropy=*/false);
                      return kernels_.log_probs_backward(scores, logits, 1, ids, scores, dtype_, 0);
                    });
    const int64_t size = int64_t{6} * 1024 * 1024 * scale_;
    const Tensor master = filled({size});
    const Parameter parameter = {dtype_ == at::kFloat ? master : filled({size}, dtype_), master,
                                 filled({size})};
    const AdamMoments moments = {filled({size}), filled({size})};
    speeds.weights = real(size) * calls_per_second(0.15, [&] {
                       std::ignore = kernels_.sum_squares(parameter.grad);
                       kernels_.optimizer_step(parameter, moments, {.epsilon = 1});
                       return parameter.master;
                     });
  }

  void measure_host_link(DeviceSpeeds& speeds) const {
    constexpr int64_t bytes = int64_t{32} * 1024 * 1024;
    const OffloadBuffer pinned(kernels_.device(), bytes);
    const Tensor on_device = kernels_.empty({bytes}, at::kByte).zero_();
    speeds.host_link = 2 * real(bytes) * calls_per_second(0.1, [&] {
                         return on_device.copy_(pinned.bytes().copy_(on_device));
                       });
  }

 private:
  [[nodiscard]] Tensor filled(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) const {
    return kernels_.empty(shape, dtype).fill_(0.01);
  }
  [[nodiscard]] Tensor activations(at::IntArrayRef shape) const {
    return filled(shape, kernels_.rounds_activations() ? dtype_ : at::kFloat);
  }

  const Kernels& kernels_;
  at::ScalarType dtype_;
  int64_t scale_;  // multiplies the shapes, since a GPU needs larger ones to be saturated
};

}  // namespace

DeviceSpeeds measure_speeds(const Kernels& kernels, bool bfloat16) {
  const SpeedBenchmark benchmark(kernels, bfloat16);
  DeviceSpeeds speeds;
  benchmark.measure_linear(speeds);
  benchmark.measure_attention(speeds);
  benchmark.measure_logits_and_optimizer(speeds);
  if (kernels.is_on_host()) {
    benchmark.measure_quantized(speeds);
  } else {
    benchmark.measure_host_link(speeds);
  }
  return speeds;
}

}  // namespace rollmesh::kernels
