#include "kernels/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include "kernels/cpu/parallel.h"

namespace rollmesh::kernels::cpu {
namespace {

// Rows of `a` that are whole tiles for every variant, and whole cache lines of the output.
constexpr int64_t row_unit = 48;
// Depth blocks start on a cache line, and never split a pair of bfloat16.
constexpr int64_t depth_unit = 32;
// A task this tall repays its own packing of `b` a hundredfold. More tasks even out the threads.
constexpr int64_t ample_rows = 32 * row_unit;

struct Workspace {
  Scratch<float> packed;
  Scratch<float> encoded;
  Scratch<float> staged;
  Scratch<float> sums;
  Scratch<Bfloat16> narrowed;
};

// Where a block of a factor lies: `lines` runs of `length` values.
struct Block {
  const std::byte* data;
  int64_t value_bytes;
  int64_t lines;
  int64_t length;
  int64_t stride;

  Block(const Factor& factor, Range outer, Range depth)
      : value_bytes(factor.is_bfloat16 ? 2 : 4), stride(factor.stride) {
    const auto [across, along] =
        factor.depth_is_contiguous ? std::pair(outer, depth) : std::pair(depth, outer);
    data = static_cast<const std::byte*>(factor.data) +
           (((across.first * stride) + along.first) * value_bytes);
    lines = across.size;
    length = along.size;
  }

  [[nodiscard]] bool is_whole_words() const {
    return reinterpret_cast<std::uintptr_t>(data) % sizeof(float) == 0 && stride % 2 == 0 &&
           length % 2 == 0;
  }

  template <class T>
  [[nodiscard]] const T* line(int64_t index) const {
    return reinterpret_cast<const T*>(data) + (index * stride);
  }
};

// How far a part has come. Its chunks of rows are taken block by block of the depth.
struct alignas(64) Progress {
  std::atomic<int64_t> taken;
  std::array<std::atomic<int>, ample_rows / row_unit> added;  // blocks, for each chunk
};

// One thread's part of a product. It works on 32-bit words: floats, or for a variant with a dot
// instruction, pairs of bfloat16 that are neighbours in depth.
class Part {
 public:
  Part(const Variant& variant, const Gemm& problem, Workspace& space)
      : variant_(variant),
        problem_(problem),
        space_(space),
        pairs_(problem.bfloat16 && variant.multiply_pairs != nullptr) {}

  // Another thread may help with the same `progress`.
  void run(Range rows, Range columns, int64_t depth_blocks, Progress& progress) {
    // A chunk that is copied must stay in the cache. One that is read in place gains from length.
    const bool is_copied = problem_.bfloat16 || !problem_.a.depth_is_contiguous;
    const int64_t length = is_copied ? row_unit : std::clamp(rows.size / 4, row_unit, 4 * row_unit);
    const int64_t chunks = ceil_div(rows.size, round_up(length, row_unit));
    const bool is_thin = problem_.transposed && problem_.a.depth_is_contiguous &&
                         problem_.b.depth_is_contiguous && 2 * columns.size <= variant_.lanes &&
                         rows.size % variant_.lanes == 0;
    Product product;
    int64_t packed = -1;
    for (int64_t index = 0; (index = progress.taken++) < depth_blocks * chunks;) {
      const int64_t block = index / chunks;
      const Range depth = split_evenly(problem_.depth, depth_blocks, block, depth_unit);
      if (std::exchange(packed, block) != block)
        product = is_thin ? lay_out(columns, depth) : pack(columns, depth);
      const Range chunk = split_evenly(rows.size, chunks, index % chunks, row_unit);
      std::atomic<int>& added = progress.added.at(index % chunks);
      for (int blocks = added; blocks < block; blocks = added) added.wait(blocks);
      std::invoke(is_thin ? &Part::multiply_thin : &Part::multiply, this, product,
                  Range{rows.first + chunk.first, chunk.size}, columns, depth);
      ++added;
      added.notify_one();
    }
  }

 private:
  [[nodiscard]] int64_t words(Range depth) const {
    return pairs_ ? ceil_div(depth.size, 2) : depth.size;
  }

  // A line of the block in bfloat16. Two results, in different `slot`s, are valid at a time.
  const Bfloat16* narrowed(const Block& block, int64_t line, int64_t slot) {
    if (block.value_bytes == 2) return block.line<Bfloat16>(line);
    Bfloat16* to = space_.narrowed.get(2 * block.length) + (slot * block.length);
    variant_.narrow(block.line<float>(line), block.length, to);
    return to;
  }

  // The block as words, with the same axis contiguous.
  Rows<const float> encode(const Factor& factor, Range outer, Range depth) {
    const Block block(factor, outer, depth);
    if (!problem_.bfloat16) return {block.line<float>(0), block.stride};
    const bool pairs_in_line = pairs_ && factor.depth_is_contiguous;
    if (pairs_in_line && factor.is_bfloat16 && block.is_whole_words()) {
      return {reinterpret_cast<const float*>(block.data), block.stride / 2};
    }
    const int64_t stride = pairs_in_line ? words(depth) : block.length;
    float* const encoded = space_.encoded.get(block.lines * stride);
    for (int64_t line = 0; line < block.lines; ++line) {
      if (!pairs_) {
        variant_.widen(narrowed(block, line, 0), block.length, encoded + (line * stride));
      } else if (pairs_in_line) {
        float* to = encoded + (line * stride);
        to[stride - 1] = 0;  // the second half of an odd line's last word
        std::memcpy(to, narrowed(block, line, 0), block.length * sizeof(Bfloat16));
      } else if (line % 2 == 0) {
        const Bfloat16* high = line + 1 < block.lines ? narrowed(block, line + 1, 1) : nullptr;
        variant_.interleave(narrowed(block, line, 0), high, block.length,
                            encoded + (line / 2 * stride));
      }
    }
    return {encoded, stride};
  }

  // Packs a block of `b`, and returns a product that lacks only `a` and `c`.
  Product pack(Range columns, Range depth) {
    const int64_t steps = words(depth);
    const int64_t width = std::min(variant_.panel, round_up(columns.size, variant_.lanes));
    float* const packed = space_.packed.get(round_up(columns.size, width) * steps);
    const Rows<const float> from = encode(problem_.b, columns, depth);
    if (columns.size % width != 0) {
      // Spare lanes are computed and thrown away, but stale denormals in them could be slow.
      std::fill_n(packed + (columns.size / width * width * steps), width * steps, 0.0F);
    }
    // A few steps of all panels at a time, so that a source with long lines is read along them.
    const int64_t band = problem_.b.depth_is_contiguous ? steps : 4;
    for (int64_t step = 0; step < steps; step += band) {
      for (int64_t column = 0; column < columns.size; column += width) {
        const int64_t count = std::min(width, columns.size - column);
        const Rows<float> to = {packed + (column * steps) + (step * width), width};
        if (problem_.b.depth_is_contiguous) {
          variant_.transpose({from.data + (column * from.stride), from.stride}, count, steps, {},
                             to);
        } else {
          variant_.copy({from.data + (step * from.stride) + column, from.stride},
                        std::min(band, steps - step), count, to);
        }
      }
    }
    return {.b = packed,
            .b_step = width,
            .b_panel = width * steps,
            .c = {},
            .columns = columns.size,
            .depth = steps};
  }

  // The same for a thin product, whose `b` has a row of `b_panel` words per column.
  Product lay_out(Range columns, Range depth) {
    const int64_t steps = words(depth);
    float* const packed = space_.packed.get(columns.size * steps);
    variant_.copy(encode(problem_.b, columns, depth), columns.size, steps, {packed, steps});
    return {.b = packed, .b_panel = steps, .c = {}, .columns = columns.size, .depth = steps};
  }

  // Where a block's sums go, and what they are added to, if `out` has a row per column.
  [[nodiscard]] std::pair<Rows<float>, Rows<const float>> find_corner(Range rows, Range columns,
                                                                      Range depth) const {
    const Rows<float> out = {problem_.out.data + (columns.first * problem_.out.stride) + rows.first,
                             problem_.out.stride};
    if (depth.first > 0) return {out, {out.data, out.stride}};
    Rows<const float> addend = problem_.addend;
    if (addend.data != nullptr) addend.data += (columns.first * addend.stride) + rows.first;
    return {out, addend};
  }

  void multiply_thin(Product product, Range rows, Range columns, Range depth) {
    const auto [out, addend] = find_corner(rows, columns, depth);
    const auto run = pairs_ ? variant_.multiply_thin_pairs : variant_.multiply_thin;
    run({encode(problem_.a, rows, depth),
         {product.b, product.b_panel},
         addend,
         out,
         rows.size,
         columns.size,
         product.depth});
  }

  void multiply(Product product, Range rows, Range columns, Range depth) {
    Rows<const float> a = encode(problem_.a, rows, depth);
    if (!problem_.a.depth_is_contiguous) {
      // The spare line keeps the rows of a tile in different cache sets.
      const int64_t stride = round_up(product.depth, 16) + 16;
      float* const staged = space_.staged.get(rows.size * stride);
      variant_.transpose(a, product.depth, rows.size, {}, {staged, stride});
      a = {staged, stride};
    }
    product.a = a.data;
    product.a_row = a.stride;
    product.rows = rows.size;

    const auto run = pairs_ ? variant_.multiply_pairs : variant_.multiply;
    if (!problem_.transposed) {
      const Rows<float> out = problem_.out;
      product.c = {out.data + (rows.first * out.stride) + columns.first, out.stride};
      product.into = depth.first > 0 || problem_.addend.data != nullptr ? Into::add : Into::assign;
      run(product);
      return;
    }
    product.columns = round_up(columns.size, variant_.lanes);
    product.c = {space_.sums.get(rows.size * product.columns), product.columns};
    run(product);
    const auto [out, addend] = find_corner(rows, columns, depth);
    variant_.transpose({product.c.data, product.c.stride}, rows.size, columns.size, addend, out);
  }

  const Variant& variant_;
  const Gemm& problem_;
  Workspace& space_;
  bool pairs_;
};

}  // namespace

void gemm(const Variant& variant, const Gemm& problem) {
  const int64_t rows = problem.a.outer;
  const int64_t columns = problem.b.outer;
  const int64_t depth_blocks = ceil_div(problem.depth, problem.blocking.depth);
  const int64_t block_depth = split_evenly(problem.depth, depth_blocks, 0, depth_unit).size;
  const int64_t panels_per_block =
      std::max<int64_t>(1, problem.blocking.packed_floats / block_depth / variant.panel);
  const int64_t column_blocks = ceil_div(columns, panels_per_block * variant.panel);
  // Enough cuts of the rows for every thread to get as many tasks.
  const int64_t even = thread_count() / std::gcd(column_blocks, thread_count());
  const int64_t row_blocks =
      std::min(even * ceil_div(rows, even * ample_rows), ceil_div(rows, row_unit));
  const int64_t parts = column_blocks * row_blocks;
  std::vector<Progress> progress(parts);
  // Cores differ in speed from moment to moment, so whoever is done goes round again to help.
  parallel_for(parts > 1 ? 2 * parts : 1, [&](int64_t task) {
    thread_local Workspace space;
    const int64_t part = task % parts;
    Part(variant, problem, space)
        .run(split_evenly(rows, row_blocks, part / column_blocks, row_unit),
             split_evenly(columns, column_blocks, part % column_blocks, variant.panel),
             depth_blocks, progress[part]);
  });
}

}  // namespace rollmesh::kernels::cpu
