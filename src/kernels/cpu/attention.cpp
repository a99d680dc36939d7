#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/attention_tasks.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/token_rows.h"

// Paged attention on the CPU. Keys and values are read in place from their KV cache slots, and each
// SIMD lane of the scores belongs to one query. A score is summed in order over the head dimension,
// and the softmax and the output are summed in order of key position. The results therefore do not
// depend on which queries share a vector, or on how the keys are paged.
namespace rollmesh::kernels::cpu {
namespace {

using namespace attention;

// The memory budget, in floats, for the partial key and value gradients of one wave of backward
// tasks. It is exceeded if a thread would otherwise have no task.
constexpr int64_t max_wave_floats = int64_t{4} * 1024 * 1024;

// A raw view of the keys or the values of a KV cache: [KV heads, slots, head size].
struct KvTensorView {
  explicit KvTensorView(const Tensor& tensor)
      : data(static_cast<const std::byte*>(tensor.const_data_ptr())),
        is_bfloat16(tensor.scalar_type() == at::kBFloat16),
        slot_bytes(tensor.size(2) * tensor.element_size()),
        head_bytes(tensor.size(1) * slot_bytes) {
    TORCH_CHECK(tensor.is_contiguous(), "keys and values must be contiguous");
  }

  [[nodiscard]] std::span<const std::byte> bytes_of(int64_t head, Range slots) const {
    return {data + (head * head_bytes) + (slots.first * slot_bytes),
            static_cast<std::size_t>(slots.size * slot_bytes)};
  }

  const std::byte* data;
  bool is_bfloat16;
  int64_t slot_bytes;
  int64_t head_bytes;
};

// The inputs that all tasks of one attention call share.
struct AttentionArgs {
  const SimdVariant& variant;
  TokenRows queries;
  KvTensorView keys;
  KvTensorView values;
  int64_t group_size;  // query heads per KV head
  int64_t window;
  const float* sinks;  // optional: one for each query head
};

// A contiguous copy of a panel's queries or output gradients, stored both ways round.
struct PanelCopy {
  ScratchBuffer<float> by_column;   // [columns, padded head size]
  ScratchBuffer<float> transposed;  // [head size, columns rounded up to whole vectors]
};

// One thread's temporaries, reused by every panel that it computes.
struct AttentionWorkspace {
  PanelCopy queries;
  PanelCopy grads;
  ScratchBuffer<float> probs;
  ScratchBuffer<float> score_grads;
  ScratchBuffer<float> weighted_sums;
  ScratchBuffer<float> sinks;
  ScratchBuffer<float> kv_copy;  // a run's keys or values, where they cannot be read in place
  std::vector<std::int32_t> first_visible;  // per column, the first key that it attends to
  std::vector<std::int32_t> last_visible;   // per column, the last key that it attends to
  std::vector<KeyRun> runs;
};

// Computes attention for one panel of a task. A panel is up to `panel_columns` (query, head)
// pairs. Each pair is a column of the score matrix, whose rows are the keys that any column attends
// to.
class QueryPanel {
 public:
  QueryPanel(const AttentionArgs& args, const AttentionTask& task, Range columns,
             AttentionWorkspace& workspace)
      : args_(args),
        variant_(args.variant),
        task_(task),
        workspace_(workspace),
        columns_(columns),
        width_(round_up(columns.size, variant_.lanes)),
        head_size_(args.queries.size()),
        padded_head_size_(round_up(head_size_, variant_.lanes)),
        key_positions_(find_key_positions()) {
    // All columns read the common prefix together. After it, each sibling reads its own slots.
    const int64_t prefix_end =
        std::clamp(shared_prefix_length(task.segments), key_positions_.first, key_positions_.end());
    workspace.runs.clear();
    append_key_runs(task.segments.front(),
                    {key_positions_.first, prefix_end - key_positions_.first}, {0, columns.size},
                    workspace.runs);
    for (int64_t index = 0; index < std::ssize(task.segments); ++index) {
      append_key_runs(task.segments[index], {prefix_end, key_positions_.end() - prefix_end},
                      {index * args.group_size, args.group_size}, workspace.runs);
    }
  }

  void forward(const TokenRows& outputs) {
    sum_over_slots(probabilities().data, args_.values, outputs);
  }

  // Writes the panel's rows of `query_grads`, and adds to `key_grads` and `value_grads`. Row 0 of
  // those two belongs to the key at position `origin`. With sinks, it also writes its rows of
  // `sink_grads`, [tokens, heads, 1].
  void backward(const TokenRows& dy, const TokenRows& query_grads, const TokenRows& sink_grads,
                int64_t origin, float* key_grads, float* value_grads) {
    const AttentionScores probs = probabilities();
    float* const score_grads = workspace_.score_grads.get(key_positions_.size * width_);
    dot_with_slots(args_.values, gather(dy, workspace_.grads), score_grads);
    variant_.softmax_columns_backward(probs, score_grads);
    for (int64_t column = 0; probs.sinks != nullptr && column < columns_.size; ++column)
      *row_of(sink_grads, column) = probs.sinks[column];
    sum_over_slots(score_grads, args_.keys, query_grads);
    const int64_t offset = (key_positions_.first - origin) * head_size_;
    accumulate_kv_grads(score_grads, workspace_.queries, key_grads + offset);
    accumulate_kv_grads(probs.data, workspace_.grads, value_grads + offset);
  }

 private:
  [[nodiscard]] int64_t position(int64_t column) const {
    return task_.position((columns_.first + column) / args_.group_size);
  }

  [[nodiscard]] Range find_key_positions() const {
    int64_t lowest = position(0);
    int64_t highest = position(columns_.size - 1);
    for (int64_t column = 0; column < columns_.size; column += args_.group_size) {
      lowest = std::min(lowest, position(column));
      highest = std::max(highest, position(column));
    }
    return task_.visible_positions({lowest, highest + 1 - lowest}, args_.window);
  }

  // The index in the score matrix of the run's first key and first column.
  [[nodiscard]] int64_t score_offset(const KeyRun& run) const {
    return ((run.position - key_positions_.first) * width_) + run.columns.first;
  }

  // The row of a [tokens, heads, size] tensor that belongs to a column's query and head.
  [[nodiscard]] float* row_of(const TokenRows& rows, int64_t column) const {
    const int64_t pair = columns_.first + column;
    return rows.at(task_.rows.first + (pair / args_.group_size),
                   (task_.kv_head * args_.group_size) + (pair % args_.group_size));
  }

  // Copies each column's row of `rows` into `into`, pads the copy with zeros, and returns its
  // transpose.
  const float* gather(const TokenRows& rows, PanelCopy& into) const {
    float* const by_column = into.by_column.get(width_ * padded_head_size_);
    for (int64_t column = 0; column < columns_.size; ++column) {
      std::copy_n(row_of(rows, column), head_size_, by_column + (column * padded_head_size_));
    }
    std::fill(by_column + (columns_.size * padded_head_size_),
              by_column + (width_ * padded_head_size_), 0.0F);
    float* const transposed = into.transposed.get((head_size_ * width_) + variant_.lanes);
    // The matmul may read one vector past the end, and discards the results of those lanes.
    std::fill_n(transposed + (head_size_ * width_), variant_.lanes, 0.0F);
    variant_.transpose({by_column, padded_head_size_}, width_, head_size_, {},
                       {transposed, width_});
    return transposed;
  }

  // Returns each column's sink, padded with zeros, or null if the layer has no sinks.
  [[nodiscard]] float* gather_sinks() const {
    if (args_.sinks == nullptr) return nullptr;
    float* const sinks = workspace_.sinks.get(width_);
    std::fill_n(sinks, width_, 0.0F);
    const float* const group = args_.sinks + (task_.kv_head * args_.group_size);
    for (int64_t column = 0; column < columns_.size; ++column)
      sinks[column] = group[(columns_.first + column) % args_.group_size];
    return sinks;
  }

  // The keys or values in `slots` as float32, where each row can be read in whole vectors. They are
  // copied only if they are bfloat16 or the head size is not a multiple of `lanes`.
  [[nodiscard]] const float* load_slots(const KvTensorView& kv_tensor, Range slots) const {
    const std::byte* data = kv_tensor.bytes_of(task_.kv_head, slots).data();
    const auto* floats = reinterpret_cast<const float*>(data);
    if (!kv_tensor.is_bfloat16 && head_size_ == padded_head_size_) return floats;
    float* const copy = workspace_.kv_copy.get((slots.size * head_size_) + variant_.lanes);
    if (kv_tensor.is_bfloat16) {
      variant_.to_float32(reinterpret_cast<const Bfloat16*>(data), slots.size * head_size_, copy);
    } else {
      std::copy_n(floats, slots.size * head_size_, copy);
    }
    return copy;
  }

  // Returns what to prefetch during a run: the next run, or after the last run of keys, the first
  // of values. The hardware prefetcher predicts neither a sequence's scattered pages, nor the order
  // in which a matmul's tiles read a run.
  [[nodiscard]] Prefetcher upcoming(const KeyRun& run, const KvTensorView& kv_tensor) const {
    const bool is_last = &run == &workspace_.runs.back();
    if (is_last && &kv_tensor == &args_.values) return {};
    const std::span<const std::byte> next =
        is_last ? args_.values.bytes_of(task_.kv_head, workspace_.runs.front().slots)
                : kv_tensor.bytes_of(task_.kv_head, std::next(&run)->slots);
    return {next.data(), 0, std::ssize(next), 1};
  }

  // Computes scores(key, column) = the dot product of the key's row of `kv_tensor` with the column
  // of `vectors`. This is K * Q^T for the scores, and V * dY^T for the probabilities' gradient.
  void dot_with_slots(const KvTensorView& kv_tensor, const float* vectors, float* scores) const {
    for (const KeyRun& run : workspace_.runs) {
      variant_.matmul({.a = load_slots(kv_tensor, run.slots),
                       .a_row_stride = head_size_,
                       .b = vectors + run.columns.first,
                       .b_k_stride = width_,
                       .b_panel_stride = variant_.panel_width,
                       .c = {scores + score_offset(run), width_},
                       .rows = run.slots.size,
                       .columns = run.columns.size == columns_.size ? width_ : run.columns.size,
                       .depth = head_size_,
                       .upcoming = upcoming(run, kv_tensor)});
    }
  }

  // Computes the panel's attention probabilities, with the causal and sliding-window mask.
  AttentionScores probabilities() {
    const AttentionScores scores = {workspace_.probs.get(key_positions_.size * width_),
                                    key_positions_.size, width_,
                                    1 / std::sqrt(static_cast<float>(head_size_)), gather_sinks()};
    dot_with_slots(args_.keys, gather(args_.queries, workspace_.queries), scores.data);
    workspace_.first_visible.assign(width_, 0);
    workspace_.last_visible.assign(width_, 0);
    for (int64_t column = 0; column < columns_.size; ++column) {
      const Range seen = task_.visible_positions({position(column), 1}, args_.window);
      workspace_.first_visible[column] =
          static_cast<std::int32_t>(seen.first - key_positions_.first);
      workspace_.last_visible[column] =
          static_cast<std::int32_t>(seen.end() - 1 - key_positions_.first);
    }
    variant_.softmax_columns(scores, workspace_.first_visible.data(),
                             workspace_.last_visible.data());
    return scores;
  }

  // Writes each column's row of `outputs`: the sum over keys of weights(key, column) times the
  // key's row of `kv_tensor`. This gives the attention output, or the queries' gradient.
  void sum_over_slots(const float* weights, const KvTensorView& kv_tensor,
                      const TokenRows& outputs) const {
    float* const weighted_sums = workspace_.weighted_sums.get(columns_.size * head_size_);
    for (const KeyRun& run : workspace_.runs) {
      variant_.matmul(
          {.a = weights + score_offset(run),
           .a_row_stride = 1,
           .a_k_stride = width_,
           .b = load_slots(kv_tensor, run.slots),
           .b_k_stride = head_size_,
           .b_panel_stride = variant_.panel_width,
           .c = {weighted_sums + (run.columns.first * head_size_), head_size_},
           .rows = run.columns.size,
           .columns = head_size_,
           .depth = run.slots.size,
           .mode = run.position == key_positions_.first ? OutputMode::assign : OutputMode::resume,
           .upcoming = upcoming(run, kv_tensor)});
    }
    for (int64_t column = 0; column < columns_.size; ++column) {
      std::copy_n(weighted_sums + (column * head_size_), head_size_, row_of(outputs, column));
    }
  }

  // Adds to each key's row of `sums` the sum over columns of weights(key, column) times the
  // column's row of `vectors`. This gives the gradient of the keys or of the values.
  void accumulate_kv_grads(const float* weights, PanelCopy& vectors, float* sums) const {
    for (const KeyRun& run : workspace_.runs) {
      float* const rows = sums + ((run.position - key_positions_.first) * head_size_);
      const int64_t floats = run.slots.size * head_size_;
      variant_.matmul({.a = weights + score_offset(run),
                       .a_row_stride = width_,
                       .b = vectors.by_column.get(width_ * padded_head_size_),
                       .b_k_stride = padded_head_size_,
                       .b_panel_stride = variant_.panel_width,
                       .c = {rows, head_size_},
                       .rows = run.slots.size,
                       .columns = head_size_,
                       .depth = columns_.size,
                       .mode = OutputMode::resume,
                       .upcoming = {rows + floats, 0, 4 * floats, 1}});
    }
  }

  const AttentionArgs& args_;
  const SimdVariant& variant_;
  const AttentionTask& task_;
  AttentionWorkspace& workspace_;
  Range columns_;  // among the task's (query, head) pairs
  int64_t width_;  // the number of columns, rounded up to whole vectors
  int64_t head_size_;
  int64_t padded_head_size_;
  Range key_positions_;  // the positions that at least one column attends to
};

template <class Body>
void for_each_panel(const AttentionArgs& args, const AttentionTask& task, const Body& body) {
  thread_local AttentionWorkspace workspace;
  const int64_t columns = task.rows.size * args.group_size;
  for (int64_t first = 0; first < columns; first += panel_columns) {
    body(QueryPanel(args, task, {first, std::min(panel_columns, columns - first)}, workspace));
  }
}

AttentionArgs make_attention_args(const SimdVariant& variant, const Tensor& queries,
                                  const KeyValues& kv, const AttentionOptions& options) {
  return {variant,
          TokenRows(queries),
          KvTensorView(kv.keys),
          KvTensorView(kv.values),
          queries.size(1) / kv.keys.size(0),
          options.window,
          optional_floats(options.sinks.value)};
}

Range key_positions_of(const AttentionTask& task, int64_t window) {
  return task.visible_positions({task.first_position, task.rows.size}, window);
}

// Adds the partial gradients [tasks, positions, size] of the tasks of `kv_head` to their slots in
// `total` [slots, KV heads, size], in the order of the tasks.
void add_to_slots(std::span<const AttentionTask> tasks, int64_t window, int64_t kv_head,
                  const TokenRows& partial, const TokenRows& total) {
  std::vector<KeyRun> runs;
  for (int64_t index = 0; index < std::ssize(tasks); ++index) {
    if (tasks[index].kv_head != kv_head) continue;
    const Range keys = key_positions_of(tasks[index], window);
    runs.clear();
    append_key_runs(tasks[index].segments.front(), keys, {}, runs);
    for (const KeyRun& run : runs) {
      for (int64_t key = 0; key < run.slots.size; ++key) {
        add_to(total.at(run.slots.first + key, kv_head),
               partial.at(index, run.position - keys.first + key), total.size());
      }
    }
  }
}

}  // namespace

int64_t Kernels::attention_panel() const { return panel_columns; }

void Kernels::write_kv_cache(const Tensor& x, const Tensor& slots, const Tensor& cache) const {
  const TokenRows inputs(x);
  const auto targets = slots.accessor<int64_t, 1>();
  const int64_t heads = x.size(1);
  const int64_t head_stride = cache.stride(0);
  const bool is_bfloat16 = cache.scalar_type() == at::kBFloat16;
  void* const data = cache.data_ptr();
  parallel_for_blocks(inputs.count(), inputs.rows_per_task(), [&](Range rows) {
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const int64_t offset = (row % heads * head_stride) + (targets[row / heads] * inputs.size());
      if (is_bfloat16) {
        variant_.to_bfloat16(inputs[row], inputs.size(), static_cast<Bfloat16*>(data) + offset);
      } else {
        std::copy_n(inputs[row], inputs.size(), static_cast<float*>(data) + offset);
      }
    }
  });
}

Tensor Kernels::attention(const Tensor& queries, const KeyValues& kv,
                          const AttentionMetadata& metadata,
                          const AttentionOptions& options) const {
  const Tensor y = empty(queries.sizes(), at::kFloat);
  const TokenRows outputs(y);
  const AttentionArgs args = make_attention_args(variant_, queries, kv, options);
  // A task joins no more siblings than fit in one panel, and few enough that each thread still gets
  // about two tasks.
  const int64_t kv_heads = kv.keys.size(0);
  const int64_t siblings_per_task =
      ceil_div(std::ssize(metadata.segments) * kv_heads, 2 * thread_count());
  const std::vector<AttentionTask> tasks = make_tasks(
      metadata.segments, kv_heads, std::min(panel_columns / args.group_size, siblings_per_task));
  parallel_for(std::ssize(tasks), [&](int64_t index) {
    for_each_panel(args, tasks[index], [&](QueryPanel panel) { panel.forward(outputs); });
  });
  return y;
}

AttentionGrads Kernels::attention_backward(const Tensor& dy, const Tensor& /*output*/,
                                           const Tensor& queries, const KeyValues& kv,
                                           const AttentionMetadata& metadata,
                                           const AttentionOptions& options) const {
  const int64_t kv_heads = kv.keys.size(0);
  const int64_t size = queries.size(2);
  const int64_t window = options.window;
  const auto zeros = [&] { return empty({kv.keys.size(1), kv_heads, size}, at::kFloat).zero_(); };
  AttentionGrads grads = {empty(queries.sizes(), at::kFloat), zeros(), zeros()};
  const AttentionArgs args = make_attention_args(variant_, queries, kv, options);
  const std::vector<AttentionTask> tasks = make_tasks(metadata.segments, kv_heads, 1);
  int64_t longest = 0;
  for (const AttentionTask& task : tasks)
    longest = std::max(longest, key_positions_of(task, window).size);

  // Many tasks contribute to the key and value gradients of a shared prompt. To fix the order of
  // summation, each task accumulates into its own buffer, and the buffers are added up in the order
  // of the tasks. The tasks run in waves to bound the buffers' memory, which does not change that
  // order.
  const int64_t affordable = std::max(thread_count(), max_wave_floats / (2 * longest * size));
  const int64_t wave_size = std::min({std::ssize(tasks), 8 * thread_count(), affordable});
  const Tensor partial = empty({2, wave_size, longest, size}, at::kFloat);
  const std::array partials = {TokenRows(partial[0]), TokenRows(partial[1])};
  const std::array totals = {TokenRows(grads.keys), TokenRows(grads.values)};
  const TokenRows output_grads(dy);
  const TokenRows query_grads(grads.queries);
  const Tensor by_token =
      args.sinks != nullptr ? empty({queries.size(0), queries.size(1), 1}, at::kFloat) : Tensor();
  const TokenRows sink_grads(by_token);
  for (int64_t first = 0; first < std::ssize(tasks); first += wave_size) {
    const auto wave =
        std::span(tasks).subspan(first, std::min(wave_size, std::ssize(tasks) - first));
    parallel_for(std::ssize(wave), [&](int64_t index) {
      const Range keys = key_positions_of(wave[index], window);
      for (const TokenRows& rows : partials) std::fill_n(rows.at(index, 0), keys.size * size, 0.0F);
      for_each_panel(args, wave[index], [&](QueryPanel panel) {
        panel.backward(output_grads, query_grads, sink_grads, keys.first, partials[0].at(index, 0),
                       partials[1].at(index, 0));
      });
    });
    parallel_for(2 * kv_heads, [&](int64_t job) {
      add_to_slots(wave, window, job / 2, partials[job % 2], totals[job % 2]);
    });
  }
  if (float* const sums = optional_floats(options.sinks.grad)) {
    for (int64_t token = 0; token < queries.size(0); ++token)
      add_to(sums, sink_grads.at(token, 0), queries.size(1));
  }
  return grads;
}

}  // namespace rollmesh::kernels::cpu
