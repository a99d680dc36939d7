#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/attention_tasks.h"
#include "kernels/cpu/fetch.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/token_rows.h"

// Keys and values are read from their slots, and the scores have a lane per query. A score is one
// chain of sums over the head; the softmax and the output are chains over positions in order. None
// of that depends on which queries share a vector, or on how the keys are paged.
namespace rollmesh::kernels::cpu {
namespace {

using namespace attention;

// For the sums of the backward pass's tasks, unless that would leave a thread without one.
constexpr int64_t wave_floats = int64_t{4} * 1024 * 1024;

// One of the KV tensors.
struct Slots {
  explicit Slots(const Tensor& tensor)
      : data(static_cast<const std::byte*>(tensor.const_data_ptr())),
        is_bfloat16(tensor.scalar_type() == at::kBFloat16),
        slot_bytes(tensor.size(2) * tensor.element_size()),
        head_bytes(tensor.size(1) * slot_bytes) {
    TORCH_CHECK(tensor.is_contiguous(), "keys and values must be contiguous");
  }

  [[nodiscard]] std::span<const std::byte> find(int64_t head, Range slots) const {
    return {data + (head * head_bytes) + (slots.first * slot_bytes),
            static_cast<std::size_t>(slots.size * slot_bytes)};
  }

  const std::byte* data;
  bool is_bfloat16;
  int64_t slot_bytes;
  int64_t head_bytes;
};

struct Problem {
  const Variant& variant;
  TokenRows queries;
  Slots keys;
  Slots values;
  int64_t group;  // query heads per KV head
  int64_t window;
};

// A panel's vectors, one per column, in both orientations.
struct Gathered {
  Scratch<float> by_column;  // [columns, padded head size]
  Scratch<float> by_value;   // [head size, width]
};

struct Buffers {
  Gathered queries;
  Gathered grads;
  Scratch<float> probs;
  Scratch<float> score_grads;
  Scratch<float> mixed;
  Scratch<float> copied;
  std::vector<std::int32_t> first;
  std::vector<std::int32_t> last;
  std::vector<Run> runs;
};

// One panel of a task's (query, head) pairs, each a column.
class Panel {
 public:
  Panel(const Problem& problem, const Task& task, Range columns, Buffers& buffers)
      : problem_(problem),
        variant_(problem.variant),
        task_(task),
        buffers_(buffers),
        columns_(columns),
        width_(round_up(columns.size, variant_.lanes)),
        size_(problem.queries.size()),
        padded_size_(round_up(size_, variant_.lanes)),
        keys_(find_keys()) {
    const int64_t split = std::clamp(shared_positions(task.segments), keys_.first, keys_.end());
    buffers.runs.clear();
    add_runs(task.segments.front(), {keys_.first, split - keys_.first}, {0, columns.size},
             buffers.runs);
    for (int64_t index = 0; index < std::ssize(task.segments); ++index) {
      add_runs(task.segments[index], {split, keys_.end() - split},
               {index * problem.group, problem.group}, buffers.runs);
    }
  }

  void attend(const TokenRows& outputs) { mix(probabilities().data, problem_.values, outputs); }

  // Adds to the gradients of the keys and values, which have a row per position from `origin`.
  void attend_backward(const TokenRows& dy, const TokenRows& query_grads, int64_t origin,
                       float* key_grads, float* value_grads) {
    const Scores probs = probabilities();
    float* const score_grads = buffers_.score_grads.get(keys_.size * width_);
    compare(problem_.values, gather(dy, buffers_.grads), score_grads);
    variant_.softmax_columns_backward(probs, score_grads);
    mix(score_grads, problem_.keys, query_grads);
    const int64_t offset = (keys_.first - origin) * size_;
    spread(score_grads, buffers_.queries, key_grads + offset);
    spread(probs.data, buffers_.grads, value_grads + offset);
  }

 private:
  [[nodiscard]] int64_t position(int64_t column) const {
    return task_.position((columns_.first + column) / problem_.group);
  }

  [[nodiscard]] Range find_keys() const {
    int64_t least = position(0);
    int64_t most = position(columns_.size - 1);
    for (int64_t column = 0; column < columns_.size; column += problem_.group) {
      least = std::min(least, position(column));
      most = std::max(most, position(column));
    }
    return visible({least, most + 1 - least}, problem_.window);
  }

  // Where a run's first key meets its first column, among the scores.
  [[nodiscard]] int64_t corner(const Run& run) const {
    return ((run.position - keys_.first) * width_) + run.columns.first;
  }

  [[nodiscard]] float* vector_of(const TokenRows& rows, int64_t column) const {
    const int64_t pair = columns_.first + column;
    return rows.at(task_.rows.first + (pair / problem_.group),
                   (task_.kv_head * problem_.group) + (pair % problem_.group));
  }

  const float* gather(const TokenRows& rows, Gathered& into) const {
    float* const by_column = into.by_column.get(width_ * padded_size_);
    for (int64_t column = 0; column < columns_.size; ++column) {
      std::copy_n(vector_of(rows, column), size_, by_column + (column * padded_size_));
    }
    std::fill(by_column + (columns_.size * padded_size_), by_column + (width_ * padded_size_),
              0.0F);
    float* const by_value = into.by_value.get((size_ * width_) + variant_.lanes);
    std::fill_n(by_value + (size_ * width_), variant_.lanes, 0.0F);  // read, and thrown away
    variant_.transpose({by_column, padded_size_}, width_, size_, {}, {by_value, width_});
    return by_value;
  }

  // The slots' vectors, each readable to a whole number of lanes.
  [[nodiscard]] const float* read(const Slots& tensor, Range slots) const {
    const std::byte* data = tensor.find(task_.kv_head, slots).data();
    const auto* floats = reinterpret_cast<const float*>(data);
    if (!tensor.is_bfloat16 && size_ == padded_size_) return floats;
    float* const copy = buffers_.copied.get((slots.size * size_) + variant_.lanes);
    if (tensor.is_bfloat16) {
      variant_.widen(reinterpret_cast<const Bfloat16*>(data), slots.size * size_, copy);
    } else {
      std::copy_n(floats, slots.size * size_, copy);
    }
    return copy;
  }

  // A sample's own pages lie anywhere and are read once, so no hardware foresees the next one.
  void fetch_after(const Run& run, const Slots& tensor) const {
    if (task_.segments.front().queries.size > 1 || &run == &buffers_.runs.back()) return;
    const std::span<const std::byte> next = tensor.find(task_.kv_head, std::next(&run)->slots);
    for (std::size_t at = 0; at < next.size(); at += line_floats * sizeof(float))
      fetch<Cache::second>(&next[at]);
  }

  // scores(key, column) = the key's vector in `tensor` . the column's vector
  void compare(const Slots& tensor, const float* vectors, float* scores) const {
    for (const Run& run : buffers_.runs) {
      fetch_after(run, tensor);
      variant_.multiply({.a = read(tensor, run.slots),
                         .a_row = size_,
                         .b = vectors + run.columns.first,
                         .b_step = width_,
                         .c = {scores + corner(run), width_},
                         .rows = run.slots.size,
                         .columns = run.columns.size == columns_.size ? width_ : run.columns.size,
                         .depth = size_});
    }
  }

  Scores probabilities() {
    const Scores scores = {buffers_.probs.get(keys_.size * width_), keys_.size, width_,
                           1 / std::sqrt(static_cast<float>(size_))};
    compare(problem_.keys, gather(problem_.queries, buffers_.queries), scores.data);
    buffers_.first.assign(width_, 0);
    buffers_.last.assign(width_, 0);
    for (int64_t column = 0; column < columns_.size; ++column) {
      const Range seen = visible({position(column), 1}, problem_.window);
      buffers_.first[column] = static_cast<std::int32_t>(seen.first - keys_.first);
      buffers_.last[column] = static_cast<std::int32_t>(seen.end() - 1 - keys_.first);
    }
    variant_.softmax_columns(scores, buffers_.first.data(), buffers_.last.data());
    return scores;
  }

  // Each column's output = the sum over keys of weights(key, column) * the key's vector in `tensor`
  void mix(const float* weights, const Slots& tensor, const TokenRows& outputs) const {
    float* const mixed = buffers_.mixed.get(columns_.size * size_);
    for (const Run& run : buffers_.runs) {
      fetch_after(run, tensor);
      variant_.multiply({.a = weights + corner(run),
                         .a_row = 1,
                         .a_step = width_,
                         .b = read(tensor, run.slots),
                         .b_step = size_,
                         .b_panel = variant_.panel,
                         .c = {mixed + (run.columns.first * size_), size_},
                         .rows = run.columns.size,
                         .columns = size_,
                         .depth = run.slots.size,
                         .into = run.position == keys_.first ? Into::assign : Into::resume});
    }
    for (int64_t column = 0; column < columns_.size; ++column) {
      std::copy_n(mixed + (column * size_), size_, vector_of(outputs, column));
    }
  }

  // Each key's row of `sums` += the sum over columns of weights(key, column) * the column's vector
  void spread(const float* weights, Gathered& vectors, float* sums) const {
    variant_.multiply({.a = weights,
                       .a_row = width_,
                       .b = vectors.by_column.get(width_ * padded_size_),
                       .b_step = padded_size_,
                       .b_panel = variant_.panel,
                       .c = {sums, size_},
                       .rows = keys_.size,
                       .columns = size_,
                       .depth = columns_.size,
                       .into = Into::resume});
  }

  const Problem& problem_;
  const Variant& variant_;
  const Task& task_;
  Buffers& buffers_;
  Range columns_;
  int64_t width_;
  int64_t size_;
  int64_t padded_size_;
  Range keys_;
};

template <class Body>
void for_each_panel(const Problem& problem, const Task& task, const Body& body) {
  thread_local Buffers buffers;
  const int64_t columns = task.rows.size * problem.group;
  for (int64_t first = 0; first < columns; first += problem.variant.panel) {
    body(Panel(problem, task, {first, std::min(problem.variant.panel, columns - first)}, buffers));
  }
}

Problem describe(const Variant& variant, const Tensor& queries, const KeyValues& kv,
                 int64_t window) {
  return {variant,
          TokenRows(queries),
          Slots(kv.keys),
          Slots(kv.values),
          queries.size(1) / kv.keys.size(0),
          window};
}

Range keys_of(const Task& task, int64_t window) {
  return visible({task.first_position, task.rows.size}, window);
}

// Adds each task's rows of `partial` [tasks, positions, size] to their slots in `total`, in order.
void add_to_slots(std::span<const Task> tasks, int64_t window, int64_t kv_head,
                  const TokenRows& partial, const TokenRows& total) {
  std::vector<Run> runs;
  for (int64_t index = 0; index < std::ssize(tasks); ++index) {
    if (tasks[index].kv_head != kv_head) continue;
    const Range keys = keys_of(tasks[index], window);
    runs.clear();
    add_runs(tasks[index].segments.front(), keys, {}, runs);
    for (const Run& run : runs) {
      for (int64_t key = 0; key < run.slots.size; ++key) {
        add_to(total.at(run.slots.first + key, kv_head),
               partial.at(index, run.position - keys.first + key), total.size());
      }
    }
  }
}

}  // namespace

void Kernels::write_kv_cache(const Tensor& x, const Tensor& slots, const Tensor& cache) const {
  const TokenRows inputs(x);
  const auto targets = slots.accessor<int64_t, 1>();
  const int64_t heads = x.size(1);
  const int64_t head_stride = cache.stride(0);
  const bool is_bfloat16 = cache.scalar_type() == at::kBFloat16;
  void* const data = cache.data_ptr();
  parallel_blocks(inputs.count(), inputs.block(), [&](Range rows) {
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const int64_t offset = (row % heads * head_stride) + (targets[row / heads] * inputs.size());
      if (is_bfloat16) {
        variant_.narrow(inputs[row], inputs.size(), static_cast<Bfloat16*>(data) + offset);
      } else {
        std::copy_n(inputs[row], inputs.size(), static_cast<float*>(data) + offset);
      }
    }
  });
}

Tensor Kernels::attention(const Tensor& queries, const KeyValues& kv,
                          std::span<const Segment> segments, int64_t window) const {
  const Tensor y = empty(queries.sizes(), at::kFloat);
  const TokenRows outputs(y);
  const Problem problem = describe(variant_, queries, kv, window);
  // Siblings fill one panel at most, and leave every thread a few tasks.
  const int64_t kv_heads = kv.keys.size(0);
  const int64_t per_task = ceil_div(std::ssize(segments) * kv_heads, 2 * thread_count());
  const std::vector<Task> tasks =
      cut_into_tasks(segments, kv_heads, std::min(variant_.panel / problem.group, per_task));
  parallel_for(std::ssize(tasks), [&](int64_t index) {
    for_each_panel(problem, tasks[index], [&](Panel panel) { panel.attend(outputs); });
  });
  return y;
}

AttentionGrads Kernels::attention_backward(const Tensor& dy, const Tensor& queries,
                                           const KeyValues& kv, std::span<const Segment> segments,
                                           int64_t window) const {
  const int64_t kv_heads = kv.keys.size(0);
  const int64_t size = queries.size(2);
  const auto zeros = [&] { return empty({kv.keys.size(1), kv_heads, size}, at::kFloat).zero_(); };
  AttentionGrads grads = {empty(queries.sizes(), at::kFloat), zeros(), zeros()};
  const Problem problem = describe(variant_, queries, kv, window);
  const std::vector<Task> tasks = cut_into_tasks(segments, kv_heads, 1);
  int64_t longest = 0;
  for (const Task& task : tasks) longest = std::max(longest, keys_of(task, window).size);

  // Many tasks add to a shared prompt's keys. So each sums into rows of its own, and those are
  // added up in the tasks' order. Waves bound the memory for them, and do not change that order.
  const int64_t affordable = std::max(thread_count(), wave_floats / (2 * longest * size));
  const int64_t wave_size = std::min({std::ssize(tasks), 8 * thread_count(), affordable});
  const Tensor partial = empty({2, wave_size, longest, size}, at::kFloat);
  const std::array partials = {TokenRows(partial[0]), TokenRows(partial[1])};
  const std::array totals = {TokenRows(grads.keys), TokenRows(grads.values)};
  const TokenRows output_grads(dy);
  const TokenRows query_grads(grads.queries);
  for (int64_t first = 0; first < std::ssize(tasks); first += wave_size) {
    const auto wave =
        std::span(tasks).subspan(first, std::min(wave_size, std::ssize(tasks) - first));
    parallel_for(std::ssize(wave), [&](int64_t index) {
      const Range keys = keys_of(wave[index], window);
      for (const TokenRows& rows : partials) std::fill_n(rows.at(index, 0), keys.size * size, 0.0F);
      for_each_panel(problem, wave[index], [&](Panel panel) {
        panel.attend_backward(output_grads, query_grads, keys.first, partials[0].at(index, 0),
                              partials[1].at(index, 0));
      });
    });
    parallel_for(2 * kv_heads, [&](int64_t job) {
      add_to_slots(wave, window, job / 2, partials[job % 2], totals[job % 2]);
    });
  }
  return grads;
}

}  // namespace rollmesh::kernels::cpu
