#include "kernels/cpu/gemm.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>

#include "kernels/cpu/parallel.h"
namespace rollmesh::kernels::cpu {
namespace {

// The rows of `a` are split in multiples of this, which is a whole number of tiles for every SIMD
// variant and a whole number of cache lines of a transposed output.
constexpr int64_t row_unit = 48;
// The depth axis is split in multiples of this, so that a block starts on a cache line and never
// splits a bfloat16 pair.
constexpr int64_t depth_unit = 32;
// The most rows of `a` in one partition of the output. Each partition packs `b` for itself, and
// this many rows make that cost negligible. Taller partitions would only balance the threads less
// well.
constexpr int64_t max_partition_rows = 32 * row_unit;

bool uses_pairs(const SimdVariant& variant, const GemmArgs& args) {
  return args.bfloat16 && variant.matmul_pairs != nullptr;
}

// Whether there are so few columns that the skinny matmul is faster.
bool is_skinny(const SimdVariant& variant, const GemmArgs& args) {
  return args.transposed && args.a.depth_is_contiguous && args.b.depth_is_contiguous &&
         2 * args.b.outer <= variant.lanes && args.a.outer % variant.lanes == 0;
}

// Whether the matmul reads a converted or transposed copy of `a`, as a rule.
bool is_a_copied(const SimdVariant& variant, const GemmArgs& args) {
  if (!args.a.depth_is_contiguous) return true;
  return args.bfloat16 &&
         !(args.a.is_bfloat16 && (uses_pairs(variant, args) || is_skinny(variant, args)));
}

// One thread's temporaries, reused by every GEMM that it works on.
struct GemmWorkspace {
  ScratchBuffer<float> packed;        // the current blocks of `b`
  ScratchBuffer<float> encoded;       // a block of either operand, rounded to bfloat16
  ScratchBuffer<float> dequantized;   // a block of a quantised `b`
  ScratchBuffer<float> transposed_a;  // a block of `a`, with its depth axis made contiguous
  ScratchBuffer<float> sums;          // results that are yet to be transposed into the output
  ScratchBuffer<Bfloat16> bfloat16_line;
};

// The memory of a rectangular block of an operand: `lines` contiguous runs of `length` elements.
struct OperandBlock {
  const std::byte* data;
  int64_t value_bytes;
  int64_t lines;
  int64_t length;
  int64_t stride;

  OperandBlock(const GemmOperand& operand, Range outer, Range depth)
      : value_bytes(operand.is_bfloat16 ? 2 : 4), stride(operand.stride) {
    const auto [across, along] =
        operand.depth_is_contiguous ? std::pair(outer, depth) : std::pair(depth, outer);
    data = static_cast<const std::byte*>(operand.data) +
           (((across.first * stride) + along.first) * value_bytes);
    lines = across.size;
    length = along.size;
  }

  // Whether a bfloat16 block can be read in place as aligned 32-bit pairs.
  [[nodiscard]] bool is_whole_words() const {
    return reinterpret_cast<std::uintptr_t>(data) % sizeof(float) == 0 && stride % 2 == 0 &&
           length % 2 == 0;
  }

  [[nodiscard]] Prefetcher make_prefetcher() const {
    // A line that does not start a cache line may reach into one more.
    const auto skew =
        static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(data) % cache_line_bytes);
    return {data, stride * value_bytes, (length * value_bytes) + skew, lines};
  }

  template <class T>
  [[nodiscard]] const T* line(int64_t index) const {
    return reinterpret_cast<const T*>(data) + (index * stride);
  }
};

// The unit of a GEMM's work: some depth blocks of one chunk of rows of a partition.
struct WorkItem {
  Range rows;
  Range columns;
  Range blocks;
};

int64_t count_depth_blocks(const GemmArgs& args) {
  if (!args.depth_blocks.empty()) return std::ssize(args.depth_blocks);
  return ceil_div(args.depth, args.blocking.depth);
}

Range depth_of(const GemmArgs& args, int64_t block) {
  if (!args.depth_blocks.empty()) return args.depth_blocks[block];
  return split_evenly(args.depth, count_depth_blocks(args), block, depth_unit);
}

Range longest_depth(const GemmArgs& args) {
  if (args.depth_blocks.empty()) return depth_of(args, 0);
  return std::ranges::max(args.depth_blocks, {}, &Range::size);
}

// Computes work items on the calling thread. The operands are handled as 32-bit words. A word is a
// float, or, in a bfloat16 GEMM on a variant with a dot instruction, a pair of bfloat16 values that
// are adjacent in depth.
class alignas(cache_line_bytes) ItemRunner {
 public:
  ItemRunner(const SimdVariant& variant, const GemmArgs& args)
      : variant_(variant),
        args_(args),
        uses_pairs_(uses_pairs(variant, args)),
        is_skinny_(is_skinny(variant, args)) {}

  // Packs the item's blocks of `b`, unless those were the last to be packed.
  void prepare(const WorkItem& item) {
    if (item.columns == packed_item_.columns && item.blocks == packed_item_.blocks) return;
    packed_item_ = {};  // in case there is no memory to pack into
    width_ = std::min(variant_.panel_width, round_up(item.columns.size, variant_.lanes));
    block_floats_ = round_up(item.columns.size, width_) * words(longest_depth(args_));
    packed_ = workspace().packed.get(item.blocks.size * block_floats_);
    for (int64_t at = 0; at < item.blocks.size; ++at) {
      const Range depth = depth_of(args_, item.blocks.first + at);
      float* const packed = packed_ + (at * block_floats_);
      if (is_skinny_) {
        // The skinny matmul reads each column as one contiguous row.
        variant_.copy(encode(args_.b, item.columns, depth), item.columns.size, words(depth),
                      {packed, words(depth)});
      } else {
        pack(item.columns, depth, packed);
      }
    }
    packed_item_ = item;
  }

  // Adds a prepared item to the output, and prefetches `upcoming` meanwhile.
  void multiply(const WorkItem& item, const Prefetcher& upcoming) const {
    const int64_t step = is_skinny_ && item.blocks.size > 1 ? skinny_step_rows : item.rows.size;
    for (int64_t first = item.rows.first; first < item.rows.end(); first += step) {
      const Range rows = intersect({first, step}, item.rows);
      for (int64_t at = 0; at < item.blocks.size; ++at) {
        const Range depth = depth_of(args_, item.blocks.first + at);
        const float* const packed = packed_ + (at * block_floats_);
        if (is_skinny_) {
          multiply_skinny(rows, item.columns, depth, packed);
        } else {
          multiply_panels(rows, item.columns, depth, packed, upcoming.part(item.blocks.size, at));
        }
      }
    }
  }

 private:
  static GemmWorkspace& workspace() {
    thread_local GemmWorkspace workspace;
    return workspace;
  }

  // The number of 32-bit words that a range of the depth axis takes.
  [[nodiscard]] int64_t words(Range depth) const {
    return uses_pairs_ ? ceil_div(depth.size, 2) : depth.size;
  }

  // Returns one line of the block in bfloat16, which may be in `scratch`.
  const Bfloat16* bfloat16_line(const OperandBlock& block, int64_t line, Bfloat16* scratch) const {
    if (block.value_bytes == 2) return block.line<Bfloat16>(line);
    variant_.to_bfloat16(block.line<float>(line), block.length, scratch);
    return scratch;
  }

  // Returns a block of an operand as the 32-bit words that the matmul reads, with the same axis
  // contiguous as before. The block is copied only if it needs converting.
  [[nodiscard]] MatrixView<const float> encode(const GemmOperand& operand, Range outer,
                                               Range depth) const {
    const OperandBlock block(operand, outer, depth);
    if (!args_.bfloat16) return {block.line<float>(0), block.stride};
    const bool pairs_in_line = uses_pairs_ && operand.depth_is_contiguous;
    if (pairs_in_line && operand.is_bfloat16 && block.is_whole_words()) {
      return {reinterpret_cast<const float*>(block.data), block.stride / 2};
    }
    const int64_t stride = pairs_in_line ? words(depth) : block.length;
    float* const encoded = workspace().encoded.get(block.lines * stride);
    if (!uses_pairs_) {
      Bfloat16* const scratch = workspace().bfloat16_line.get(block.length);
      for (int64_t line = 0; line < block.lines; ++line)
        variant_.to_float32(bfloat16_line(block, line, scratch), block.length,
                            encoded + (line * stride));
    } else if (pairs_in_line) {
      Bfloat16* const scratch = workspace().bfloat16_line.get(block.length);
      for (int64_t line = 0; line < block.lines; ++line) {
        float* to = encoded + (line * stride);
        to[stride - 1] = 0;  // pads the last pair of a line of odd length with zero
        std::memcpy(to, bfloat16_line(block, line, scratch), block.length * sizeof(Bfloat16));
      }
    } else if (operand.is_bfloat16) {
      variant_.pair_rows({block.line<Bfloat16>(0), block.stride}, block.lines, block.length,
                         {encoded, stride});
    } else {
      variant_.round_and_pair_rows({block.line<float>(0), block.stride}, block.lines, block.length,
                                   {encoded, stride});
    }
    return {encoded, stride};
  }

  // Like `encode`, for `b`, which may be quantised.
  [[nodiscard]] MatrixView<const float> encode_b(Range columns, Range depth) const {
    const QuantizedMatrix& quantized = args_.b.quantized;
    if (quantized.codes.data == nullptr) return encode(args_.b, columns, depth);
    const Range covered = cover_with_blocks(columns);
    const Range blocks = {covered.first / block_values, covered.size / block_values};
    float* const values = workspace().dequantized.get(depth.size * covered.size);
    for (int64_t row = 0; row < depth.size; ++row)
      variant_.dequantize(quantized, depth.first + row, blocks, values + (row * covered.size));
    return encode({values, false, false, covered.size, covered.size},
                  {columns.first - covered.first, columns.size}, {0, depth.size});
  }

  // Packs a block of `b` into panels.
  void pack(Range columns, Range depth, float* packed) const {
    const int64_t steps = words(depth);
    const int64_t width = width_;
    const MatrixView<const float> from = encode_b(columns, depth);
    if (columns.size % width != 0) {
      // The last panel's unused columns are computed and discarded. They are zeroed because
      // denormal numbers left over in the buffer could slow the arithmetic.
      std::fill_n(packed + (columns.size / width * width * steps), width * steps, 0.0F);
    }
    // If the outer axis of `b` is the contiguous one, a few values of k are copied into all panels
    // at a time, so that the source is read sequentially.
    const int64_t band = args_.b.depth_is_contiguous ? steps : 4;
    for (int64_t step = 0; step < steps; step += band) {
      for (int64_t column = 0; column < columns.size; column += width) {
        const int64_t count = std::min(width, columns.size - column);
        const MatrixView<float> to = {packed + (column * steps) + (step * width), width};
        if (args_.b.depth_is_contiguous) {
          // Other cores have written half of these lines, so all are requested at once.
          Prefetcher{from.data + (column * from.stride), 4 * from.stride, 4 * steps, count}.fetch(
              count * steps);
          variant_.transpose({from.data + (column * from.stride), from.stride}, count, steps, {},
                             to);
        } else {
          variant_.copy({from.data + (step * from.stride) + column, from.stride},
                        std::min(band, steps - step), count, to);
        }
      }
    }
  }

  // For a transposed output, returns where a block's results go and what they are added to. The
  // first depth block is added to the addend, and each later one to the output so far.
  [[nodiscard]] std::pair<MatrixView<float>, MatrixView<const float>> locate_transposed_output(
      Range rows, Range columns, Range depth) const {
    const MatrixView<float> out = {args_.out.data + (columns.first * args_.out.stride) + rows.first,
                                   args_.out.stride};
    if (depth.first > 0) return {out, {out.data, out.stride}};
    MatrixView<const float> addend = args_.addend;
    if (addend.data != nullptr) addend.data += (columns.first * addend.stride) + rows.first;
    return {out, addend};
  }

  void multiply_skinny(Range rows, Range columns, Range depth, const float* packed) const {
    const auto [out, addend] = locate_transposed_output(rows, columns, depth);
    SkinnyMatmulArgs skinny_args = {{},        {packed, words(depth)}, addend,      out,
                                    rows.size, columns.size,           words(depth)};
    const OperandBlock block(args_.a, rows, depth);
    const int64_t values_per_word = args_.a.is_bfloat16 ? 2 : 1;
    skinny_args.words_before = depth.first / values_per_word;
    skinny_args.words_after = (args_.depth - depth.end()) / values_per_word;
    if (args_.a.is_bfloat16 && !uses_pairs_ && block.is_whole_words()) {
      skinny_args.a = {reinterpret_cast<const float*>(block.data), block.stride / 2};
      skinny_args.depth /= 2;
      variant_.skinny_matmul_bfloat16(skinny_args);
      return;
    }
    skinny_args.a = encode(args_.a, rows, depth);
    (uses_pairs_ ? variant_.skinny_matmul_pairs : variant_.skinny_matmul)(skinny_args);
  }

  void multiply_panels(Range rows, Range columns, Range depth, const float* packed,
                       const Prefetcher& upcoming) const {
    MatmulArgs matmul_args = {.b = packed,
                              .b_k_stride = width_,
                              .b_panel_stride = width_ * words(depth),
                              .c = {},
                              .columns = columns.size,
                              .depth = words(depth),
                              .upcoming = upcoming};
    if (args_.transposed && upcoming.rows == 0 && depth.first == 0) {
      // Other cores have read the output's memory, and transposing would wait for each line.
      const float* const out = locate_transposed_output(rows, columns, depth).first.data;
      matmul_args.upcoming = {out, 4 * args_.out.stride, 4 * rows.size, columns.size, true};
    }
    MatrixView<const float> a = encode(args_.a, rows, depth);
    if (!args_.a.depth_is_contiguous) {
      // An extra cache line of padding puts the rows of a tile in different cache sets.
      const int64_t stride = round_up(matmul_args.depth, 16) + 16;
      float* const transposed_a = workspace().transposed_a.get(rows.size * stride);
      variant_.transpose(a, matmul_args.depth, rows.size, {}, {transposed_a, stride});
      a = {transposed_a, stride};
    }
    matmul_args.a = a.data;
    matmul_args.a_row_stride = a.stride;
    matmul_args.rows = rows.size;

    const auto kernel = uses_pairs_ ? variant_.matmul_pairs : variant_.matmul;
    if (!args_.transposed) {
      const MatrixView<float> out = args_.out;
      matmul_args.c = {out.data + (rows.first * out.stride) + columns.first, out.stride};
      matmul_args.mode =
          depth.first > 0 || args_.addend.data != nullptr ? OutputMode::add : OutputMode::assign;
      kernel(matmul_args);
      return;
    }
    matmul_args.columns = round_up(columns.size, variant_.lanes);
    matmul_args.c = {workspace().sums.get(rows.size * matmul_args.columns), matmul_args.columns};
    kernel(matmul_args);
    const auto [out, addend] = locate_transposed_output(rows, columns, depth);
    variant_.transpose({matmul_args.c.data, matmul_args.c.stride}, rows.size, columns.size, addend,
                       out);
  }

  const SimdVariant& variant_;
  const GemmArgs& args_;
  bool uses_pairs_;
  bool is_skinny_;
  WorkItem packed_item_;
  float* packed_ = nullptr;
  int64_t block_floats_ = 0;  // the room for each block in `packed_`
  int64_t width_ = 0;         // of a packed panel
};

// Divides the output of a GEMM into partitions for a number of threads. The work items are numbered
// by partition, then by pass, and then by chunk of rows. A pass covers some depth blocks.
class WorkItems {
 public:
  WorkItems(const SimdVariant& variant, const GemmArgs& args, int64_t threads)
      : args_(args),
        is_a_copied_(is_a_copied(variant, args)),
        panel_width_(variant.panel_width),
        depth_blocks_(count_depth_blocks(args)) {
    const int64_t rows = args.a.outer;
    const int64_t words = ceil_div(longest_depth(args).size, uses_pairs(variant, args) ? 2 : 1);
    const int64_t packed_columns = args.blocking.packed_floats / words;
    column_blocks_ =
        ceil_div(args.b.outer, std::max<int64_t>(1, packed_columns / panel_width_) * panel_width_);
    // Decoding has so few columns that several blocks can be packed at once. It then reads whole
    // rows of the weights, which memory delivers much faster than parts of rows.
    const int64_t blocks_per_pass =
        args.transposed ? packed_columns / round_up(args.b.outer, variant.lanes) : 1;
    passes_ = ceil_div(depth_blocks_, std::max<int64_t>(1, blocks_per_pass));
    // The number of row blocks is a multiple of this where possible, so that the partitions divide
    // evenly among the threads.
    const int64_t multiple = threads / std::gcd(column_blocks_, threads);
    row_blocks_ = std::min(multiple * ceil_div(rows, multiple * max_partition_rows),
                           ceil_div(rows, row_unit));
    // If a chunk of `a` is copied or visited for several blocks, it is short so that it stays in
    // the cache. Otherwise longer chunks are faster.
    const int64_t tallest = split_evenly(rows, row_blocks_, 0, row_unit).size;
    const int64_t length = is_a_copied_ || passes_ < depth_blocks_
                               ? row_unit
                               : std::clamp(tallest / 4, row_unit, 4 * row_unit);
    chunks_ = ceil_div(tallest, round_up(length, row_unit));
  }

  [[nodiscard]] int64_t per_partition() const { return passes_ * chunks_; }
  [[nodiscard]] int64_t count() const { return column_blocks_ * row_blocks_ * per_partition(); }
  [[nodiscard]] bool has_several_passes() const { return passes_ > 1; }
  // The item of the previous pass over the same part of the output, if there is one.
  [[nodiscard]] std::optional<int64_t> predecessor(int64_t index) const {
    return index % per_partition() >= chunks_ ? std::optional(index - chunks_) : std::nullopt;
  }

  WorkItem operator[](int64_t index) const {
    const int64_t partition = index / per_partition();
    const Range rows =
        split_evenly(args_.a.outer, row_blocks_, partition / column_blocks_, row_unit);
    const Range chunk = split_evenly(rows.size, chunks_, index % chunks_, row_unit);
    return {{rows.first + chunk.first, chunk.size},
            split_evenly(args_.b.outer, column_blocks_, partition % column_blocks_, panel_width_),
            split_evenly(depth_blocks_, passes_, index / chunks_ % passes_)};
  }

  // Returns what to prefetch during an item. Copying an operand does no arithmetic that could hide
  // the wait for memory, so this is the next chunk of `a` if that is copied, or else a part of the
  // next block of `b`. The forward pass's `b` is in the cache already.
  [[nodiscard]] Prefetcher upcoming(int64_t index) const {
    const int64_t next = index + (is_a_copied_ ? 1 : chunks_);
    if (next >= count() || (!is_a_copied_ && (args_.transposed || args_.b.data == nullptr)))
      return {};
    const auto [rows, columns, blocks] = (*this)[next];
    const int64_t first = depth_of(args_, blocks.first).first;
    const Range depth = {first, depth_of(args_, blocks.end() - 1).end() - first};
    if (is_a_copied_) return OperandBlock(args_.a, rows, depth).make_prefetcher();
    return OperandBlock(args_.b, columns, depth).make_prefetcher().part(chunks_, index % chunks_);
  }

 private:
  const GemmArgs& args_;
  bool is_a_copied_;
  int64_t panel_width_;
  int64_t depth_blocks_;
  int64_t passes_;
  int64_t column_blocks_;
  int64_t row_blocks_;
  int64_t chunks_;
};

}  // namespace

void gemm(const SimdVariant& variant, const GemmArgs& args) {
  if (args.a.outer == 0 || args.b.outer == 0) return;
  const WorkItems items(variant, args, thread_count());
  std::vector<ItemRunner> runners(thread_count(), ItemRunner(variant, args));
  std::vector<std::atomic<int>> is_added(items.has_several_passes() ? items.count() : 0);
  const auto run_item = [&](int64_t index) {
    // Even an item that throws must release the one that waits for it.
    const auto release = c10::make_scope_exit([&] {
      if (is_added.empty()) return;
      is_added[index] = 1;
      is_added[index].notify_one();
    });
    const WorkItem item = items[index];
    ItemRunner& runner = runners[thread_index()];
    runner.prepare(item);
    // A thread that has joined another's partition must add the depth blocks in order too.
    if (const std::optional<int64_t> before = items.predecessor(index)) is_added[*before].wait(0);
    runner.multiply(item, items.upcoming(index));
  };
  parallel_for(items.count(), run_item, items.per_partition());
}

void gemm_on_this_thread(const SimdVariant& variant, const GemmArgs& args) {
  if (args.a.outer == 0 || args.b.outer == 0) return;
  const WorkItems items(variant, args, 1);
  ItemRunner runner(variant, args);
  for (int64_t index = 0; index < items.count(); ++index) {
    const WorkItem item = items[index];
    runner.prepare(item);
    runner.multiply(item, items.upcoming(index));
  }
}

}  // namespace rollmesh::kernels::cpu
