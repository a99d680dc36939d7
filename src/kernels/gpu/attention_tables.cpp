#include "kernels/gpu/attention_tables.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>

namespace rollmesh::kernels::gpu {
namespace {

void append_row(Table& table, std::initializer_list<int64_t> row) {
  for (const int64_t value : row) {
    if (!std::in_range<std::int32_t>(value))
      throw std::length_error("a batch has more keys than the GPU kernels can index");
    table.push_back(static_cast<std::int32_t>(value));
  }
}

void append_query_tiles(Table& table, const Segment& segment, int64_t offset) {
  const int64_t position = segment.first_position();
  for (int64_t done = 0; done < segment.queries.size; done += tile_tokens) {
    append_row(table,
               {segment.queries.first + done, std::min(tile_tokens, segment.queries.size - done),
                position + done, offset});
  }
}

// The number of first positions at which two sequences have the same KV slots.
int64_t count_common_keys(const std::vector<Range>& one, const std::vector<Range>& other) {
  int64_t common = 0;
  int64_t start = 0;        // the position of `run`
  int64_t other_start = 0;  // the position of `other_run`
  auto run = one.begin();
  auto other_run = other.begin();
  while (run != one.end() && other_run != other.end() &&
         run->first - start == other_run->first - other_start) {
    common = std::min(start + run->size, other_start + other_run->size);
    if (common == start + run->size) start += (run++)->size;
    if (common == other_start + other_run->size) other_start += (other_run++)->size;
  }
  return common;
}

// Lists the chunks of the decoding tokens. Neighbours in the batch that have the same slots for a
// chunk, or for whole blocks at its start, read those slots together.
void append_chunks(ForwardTables& tables, const std::vector<const Segment*>& tokens) {
  const int64_t count = std::ssize(tokens);
  // Entry i is the number of keys in whole blocks that tokens i - 1 and i have in common.
  std::vector<int64_t> common(count + 1);
  std::vector<int64_t> lengths;
  for (int64_t token = 0; token < count; ++token) {
    lengths.push_back(tokens[token]->length());
    if (token == 0) continue;
    common[token] =
        count_common_keys(tokens[token - 1]->keys, tokens[token]->keys) / tile_tokens * tile_tokens;
  }
  for (int64_t begin = 0; count > 0 && begin < std::ranges::max(lengths); begin += chunk_keys) {
    const int64_t limit = begin + chunk_keys;
    const auto shared_end = [&](int64_t link) { return std::clamp(common[link], begin, limit); };
    for (int64_t first = 0, end = 1; first < count; first = end++) {
      if (lengths[first] <= begin) continue;
      // A token stays with its neighbours unless it shares more with the token after it.
      const int64_t shared = shared_end(end);
      while (shared > begin && end - first < max_sharing_tokens && shared_end(end) == shared &&
             shared_end(end + 1) <= shared)
        ++end;
      const bool is_shared = end - first > 1;
      append_row(tables.chunks,
                 {first, end - first, begin, is_shared ? shared : std::min(limit, lengths[first])});
      if (!is_shared || shared == limit) continue;
      for (int64_t token = first; token < end; ++token) {
        tables.decoded[((token + 1) * ForwardTables::decoded_width) - 1] = shared;
        common[token] = common[token + 1] = 0;  // a token can continue only one chunk
      }
    }
  }
  tables.chunks.front() = (std::ssize(tables.chunks) / ForwardTables::chunk_width) - 1;
}

// Capturing a graph costs as much as several steps, while padding is nearly free up to the end of
// a matmul's tile. So there are few sizes.
int64_t pad_rows(int64_t rows) {
  if (rows <= 16) return 16;
  return round_up(rows, rows <= 256 ? 64 : 128);
}

}  // namespace

ForwardTables::ForwardTables(std::span<const Segment> segments) {
  std::vector<const Segment*> tokens;
  for (const Segment& segment : segments) {
    const int64_t offset = keys;
    for (const Range& run : segment.keys) {
      append_row(runs, {keys, run.first, run.size});
      keys += run.size;
    }
    if (segment.queries.size != 1) {
      append_query_tiles(query_tiles, segment, offset);
      if (!segment.is_bidirectional) continue;
      visible_ends.resize(segments.back().queries.end());
      std::fill_n(visible_ends.begin() + segment.queries.first, segment.queries.size,
                  static_cast<std::int32_t>(keys - offset));
      continue;
    }
    tokens.push_back(&segment);
    append_row(decoded, {segment.queries.first, keys - offset, offset, partial_sums, 0});
    partial_sums += ceil_div(keys - offset, chunk_keys);
  }
  append_chunks(*this, tokens);
  chunks.resize((1 + partial_sums) * chunk_width);
}

void ForwardTables::pad_for_graph() {
  const int64_t tokens = std::ssize(decoded) / decoded_width;
  const int64_t rows = pad_rows(tokens);
  for (int64_t row = tokens; row < rows; ++row) append_row(decoded, {row, 0, 0, 0, 0});
  int64_t capacity = rows * 2 * chunk_keys;
  while (capacity < keys) capacity *= 4;
  keys = capacity;
  partial_sums = (keys / chunk_keys) + rows;
  chunks.resize((1 + partial_sums) * chunk_width);
}

BackwardTables::BackwardTables(std::span<const Segment> segments) {
  // The slots are cut wherever a segment's run begins or ends. Each piece has a list of readers.
  std::map<int64_t, Table> pieces;
  int64_t offset = 0;
  for (const Segment& segment : segments) {
    append_query_tiles(query_tiles, segment, offset);
    offset += segment.length();
    for (const Range& run : segment.keys) pieces.insert({{run.first, {}}, {run.end(), {}}});
  }
  for (const Segment& segment : segments) {
    int64_t position = segment.first_position();  // counted from the first key of `run`
    for (const Range& run : segment.keys) {
      for (auto piece = pieces.find(run.first); piece->first < run.end(); ++piece) {
        append_row(piece->second, {segment.queries.first, segment.queries.size,
                                   position - (piece->first - run.first)});
      }
      position -= run.size;
    }
  }
  for (auto piece = pieces.begin(); piece != pieces.end(); ++piece) {
    if (piece->second.empty()) continue;
    const int64_t first_reader = std::ssize(readers) / 3;
    readers.insert(readers.end(), piece->second.begin(), piece->second.end());
    const int64_t size = std::next(piece)->first - piece->first;
    for (int64_t done = 0; done < size; done += tile_tokens) {
      append_row(key_tiles, {piece->first + done, std::min(tile_tokens, size - done), done,
                             first_reader, std::ssize(readers) / 3});
    }
  }
}

}  // namespace rollmesh::kernels::gpu
