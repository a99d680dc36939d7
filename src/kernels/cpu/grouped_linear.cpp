#include <cstring>

#include "kernels/cpu/dense_matrix.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/quantized_gemm.h"
#include "kernels/cpu/quantized_linear.h"
#include "kernels/cpu/token_rows.h"

// Products that are grouped by expert. A task gathers some of one expert's rows, multiplies them
// while they are in the cache, and scatters the results. One parallel region runs all the tasks.
namespace rollmesh::kernels::cpu {
namespace {

// The most rows and outputs of a forward task, whose results then fit the L2 cache.
constexpr int64_t forward_task_rows = 96;
constexpr int64_t forward_task_outputs = 1536;
// Outputs are split in multiples of this, which is a whole number of tiles for every SIMD variant.
constexpr int64_t output_unit = 48;
// The backward pass packs the weights and passes over their gradient once for this many rows.
constexpr int64_t backward_block_rows = 512;

using Choices = std::span<const std::int32_t>;

MatrixView<float> grad_of(const Parameter& stacked, int64_t expert) {
  return {stacked.grad.data_ptr<float>() + (expert * stacked.grad.stride(0)),
          stacked.grad.stride(1)};
}

// One thread's temporaries.
struct ExpertWorkspace {
  ScratchBuffer<float> inputs;
  ScratchBuffer<QuantizedBlock> rounded_inputs;
  ScratchBuffer<float> output_grads;
  ScratchBuffer<float> low_rank;
  ScratchBuffer<float> results;
};

// Some of the choices of one expert.
struct ExpertRows {
  int64_t expert;
  Choices choices;
};

// Lists the chosen experts, and zeroes the rows of `results` that belong to skipped choices.
std::vector<ExpertRows> list_chosen(const ExpertGroups& groups, const TokenRows& results) {
  const Choices order(groups.order.const_data_ptr<std::int32_t>(), groups.choices());
  const auto* const starts = groups.starts.const_data_ptr<std::int32_t>();
  std::vector<ExpertRows> chosen;
  for (int64_t expert = 0; expert < groups.experts(); ++expert) {
    if (const int64_t count = starts[expert + 1] - starts[expert]; count > 0)
      chosen.push_back({expert, order.subspan(starts[expert], count)});
  }
  for (const std::int32_t choice : order.subspan(starts[groups.experts()]))
    std::fill_n(results[choice], results.size(), 0.0F);
  // The largest tasks go first, so that the threads finish at about the same time.
  std::ranges::sort(chosen, std::greater(),
                    [](const ExpertRows& rows) { return rows.choices.size(); });
  return chosen;
}

// Cuts an expert's choices into blocks of about equal size, and of at most `most`.
std::vector<ExpertRows> cut_into_blocks(const ExpertRows& rows, int64_t most, int64_t unit) {
  const int64_t count = ceil_div(std::ssize(rows.choices), most);
  std::vector<ExpertRows> blocks;
  for (int64_t index = 0; index < count; ++index) {
    const Range block = split_evenly(std::ssize(rows.choices), count, index, unit);
    blocks.push_back({rows.expert, rows.choices.subspan(block.first, block.size)});
  }
  return blocks;
}

// Multiplies some rows by one expert's weights, either as a task or with all threads. Both ways
// give the same bits, and a forward product has those of `Kernels::linear`.
class ExpertProducts {
 public:
  ExpertProducts(const SimdVariant& variant, const ExpertWeights& weights, int64_t all_choices,
                 ExpertRows rows, bool is_task)
      : variant_(variant),
        weights_(weights),
        all_choices_(all_choices),
        expert_(rows.expert),
        choices_(rows.choices),
        rows_(std::ssize(choices_)),
        is_task_(is_task),
        bfloat16_(weights.weight.dtype() == at::kBFloat16) {}

  void forward(const TokenRows& x, Range outputs, const TokenRows& y) const {
    const bool is_quantized = weights_.weight.is_quantized();
    const DenseMatrix inputs =
        !is_quantized || weights_.rank() > 0 ? gather(x, workspace().inputs) : DenseMatrix();
    float* const results = workspace().results.get(rows_ * outputs.size);
    const float* bias = optional_floats(weights_.bias);
    if (bias != nullptr) bias += (expert_ * weights_.bias.stride(0)) + outputs.first;
    if (is_quantized) {
      apply_quantized(x, outputs, results, {bias, 0});
    } else {
      apply(DenseMatrix::of(weights_.weight.value, expert_).narrow(outputs), inputs, results,
            {bias, 0});
    }
    if (weights_.rank() > 0) {
      apply(DenseMatrix::of(weights_.lora_b.value, expert_).narrow(outputs), apply_lora_a(inputs),
            results, {results, outputs.size});
    }
    scatter(results, outputs, y);
  }

  void backward(const TokenRows& dy, const TokenRows& x, const TokenRows& dx) const {
    const DenseMatrix grads = gather(dy, workspace().output_grads);
    float* const results = workspace().results.get(rows_ * dx.size());
    apply_transposed(weights_.weight, grads, results, /*adds=*/false);
    const bool trains = weights_.weight.grad.defined();
    const DenseMatrix inputs =
        trains || weights_.rank() > 0 ? gather(x, workspace().inputs) : DenseMatrix();
    if (trains) add_weight_grad(weights_.weight, grads, inputs);
    if (weights_.rank() > 0) {
      add_weight_grad(weights_.lora_b, grads, apply_lora_a(inputs));
      float* const low_rank = workspace().low_rank.get(rows_ * weights_.rank());
      apply_transposed(weights_.lora_b, grads, low_rank, /*adds=*/false);
      const DenseMatrix low_rank_grads = scale_low_rank(low_rank);
      add_weight_grad(weights_.lora_a, low_rank_grads, inputs);
      apply_transposed(weights_.lora_a, low_rank_grads, results, /*adds=*/true);
    }
    scatter(results, {0, dx.size()}, dx);
  }

 private:
  static ExpertWorkspace& workspace() {
    thread_local ExpertWorkspace workspace;
    return workspace;
  }

  void run(const GemmArgs& args) const { (is_task_ ? gemm_on_this_thread : gemm)(variant_, args); }

  template <class Body>
  void for_each_row(const Body& body) const {
    const auto run_rows = [&](Range rows) {
      for (int64_t row = rows.first; row < rows.end(); ++row) body(row);
    };
    if (is_task_) {
      run_rows({0, rows_});
    } else {
      parallel_for_blocks(rows_, 16, run_rows);
    }
  }

  // Copies the choices' rows of `from` into `buffer`, in the dtype of the weights.
  DenseMatrix gather(const TokenRows& from, ScratchBuffer<float>& buffer) const {
    const int64_t slots = all_choices_ / from.count();
    // An extra cache line of padding puts the rows of a tile in different cache sets.
    const int64_t words = round_up(ceil_div(from.size(), bfloat16_ ? 2 : 1), 16) + 16;
    float* const to = buffer.get(rows_ * words);
    for_each_row([&](int64_t row) {
      const float* values = from[choices_[row] / slots];
      if (bfloat16_) {
        variant_.to_bfloat16(values, from.size(), reinterpret_cast<Bfloat16*>(to + (row * words)));
      } else {
        std::memcpy(to + (row * words), values, from.size() * sizeof(float));
      }
    });
    return {to, bfloat16_, rows_, from.size(), bfloat16_ ? 2 * words : words};
  }

  void scatter(const float* results, Range columns, const TokenRows& to) const {
    for_each_row([&](int64_t row) {
      std::memcpy(to[choices_[row]] + columns.first, results + (row * columns.size),
                  columns.size * sizeof(float));
    });
  }

  // Computes results = addend + inputs * weight^T.
  void apply(const DenseMatrix& weight, const DenseMatrix& inputs, float* results,
             MatrixView<const float> addend) const {
    run(forward_product(variant_, inputs, weight, addend, {results, weight.rows}));
  }

  // The same for some outputs of a quantised weight, and the choices' rows of `x`.
  void apply_quantized(const TokenRows& x, Range outputs, float* results,
                       MatrixView<const float> addend) const {
    const QuantizedMatrix weight = view_quantized(weights_.weight, expert_);
    const int64_t slots = all_choices_ / x.count();
    const int64_t blocks = x.size() / block_values;
    QuantizedBlock* const rounded = workspace().rounded_inputs.get(rows_ * blocks);
    for (int64_t row = 0; row < rows_; ++row)
      round_inputs(variant_, weight, x[choices_[row] / slots], blocks, rounded + (row * blocks));
    quantized_gemm_on_this_thread(
        variant_, {weight, outputs, {rounded, blocks}, rows_, addend, {results, outputs.size}});
  }

  // Computes grads * weight, and stores it in `results` or adds it to them.
  void apply_transposed(const Parameter& stacked, const DenseMatrix& grads, float* results,
                        bool adds) const {
    const int64_t inputs = stacked.inputs();
    run({.a = grads.by_rows(),
         .b = stacked.is_quantized() ? summed_over_outputs(view_quantized(stacked, expert_), inputs)
                                     : DenseMatrix::of(stacked.value, expert_).by_columns(),
         .depth = stacked.value.size(1),
         .blocking = input_grad_blocking(variant_),
         .bfloat16 = bfloat16_,
         .out = {results, inputs},
         .addend = {adds ? results : nullptr, inputs}});
  }

  // Adds grads^T * inputs to a weight's gradient, if it has one.
  void add_weight_grad(const Parameter& stacked, const DenseMatrix& grads,
                       const DenseMatrix& inputs) const {
    if (!stacked.grad.defined()) return;
    const MatrixView<float> sums = grad_of(stacked, expert_);
    // The GEMM transposes its `a`. With LoRA's few inputs, it is cheaper to transpose the result.
    const bool is_narrow = inputs.columns <= output_unit;
    run({.a = (is_narrow ? inputs : grads).by_columns(),
         .b = (is_narrow ? grads : inputs).by_columns(),
         .depth = rows_,
         .blocking = weight_grad_blocking(variant_),
         .bfloat16 = bfloat16_,
         .out = sums,
         .transposed = is_narrow,
         .addend = {sums.data, sums.stride}});
  }

  [[nodiscard]] DenseMatrix apply_lora_a(const DenseMatrix& inputs) const {
    float* const low_rank = workspace().low_rank.get(rows_ * weights_.rank());
    apply(DenseMatrix::of(weights_.lora_a.value, expert_), inputs, low_rank, {});
    return scale_low_rank(low_rank);
  }

  DenseMatrix scale_low_rank(float* low_rank) const {
    const int64_t rank = weights_.rank();
    for (float& value : std::span(low_rank, rows_ * rank)) value *= weights_.lora_scale;
    return {low_rank, false, rows_, rank, rank};
  }

  const SimdVariant& variant_;
  const ExpertWeights& weights_;
  int64_t all_choices_;
  int64_t expert_;
  Choices choices_;
  int64_t rows_;
  bool is_task_;
  bool bfloat16_;
};

}  // namespace

Tensor Kernels::grouped_linear(const Tensor& x, const ExpertGroups& groups,
                               const ExpertWeights& weights) const {
  const int64_t outputs = weights.weight.value.size(1);
  const Tensor y = empty({groups.choices(), outputs}, at::kFloat);
  const TokenRows inputs(x);
  const TokenRows results(y);
  std::vector<ExpertRows> blocks;
  for (const ExpertRows& rows : list_chosen(groups, results)) {
    std::ranges::copy(cut_into_blocks(rows, forward_task_rows, variant_.panel_width),
                      std::back_inserter(blocks));
  }
  if (blocks.empty()) return y;
  // With few blocks, their outputs are split until each thread has several tasks.
  const int64_t wanted = ceil_div(8 * (thread_count() - 1), std::ssize(blocks));
  const int64_t parts = std::max(ceil_div(outputs, forward_task_outputs),
                                 std::min(wanted, ceil_div(outputs, 2 * output_unit)));
  parallel_for(std::ssize(blocks) * parts, [&](int64_t task) {
    ExpertProducts(variant_, weights, groups.choices(), blocks[task / parts], /*is_task=*/true)
        .forward(inputs, split_evenly(outputs, parts, task % parts, output_unit), results);
  });
  return y;
}

Tensor Kernels::grouped_linear_backward(const Tensor& dy, const Tensor& x,
                                        const ExpertGroups& groups,
                                        const ExpertWeights& weights) const {
  const Tensor dx = empty({groups.choices(), x.size(1)}, at::kFloat);
  const TokenRows grads(dy);
  const TokenRows inputs(x);
  const TokenRows results(dx);
  // An expert's blocks add to the same gradients, so they run one after another.
  const auto run_expert = [&](const ExpertRows& rows, bool is_task) {
    for (const ExpertRows& block : cut_into_blocks(rows, backward_block_rows, 1)) {
      ExpertProducts(variant_, weights, groups.choices(), block, is_task)
          .backward(grads, inputs, results);
    }
  };
  const std::vector<ExpertRows> chosen = list_chosen(groups, results);
  // An expert with more than half of a thread's share of the rows would keep the other threads
  // waiting, so all threads work on it.
  std::span<const ExpertRows> rest = chosen;
  for (; !rest.empty() && 2 * thread_count() * std::ssize(rest[0].choices) > groups.choices();
       rest = rest.subspan(1))
    run_expert(rest[0], /*is_task=*/false);
  parallel_for(std::ssize(rest), [&](int64_t task) { run_expert(rest[task], /*is_task=*/true); });
  return dx;
}

}  // namespace rollmesh::kernels::cpu
