#pragma once

#include <span>
#include <vector>

#include "kernels/options.h"

// The tables that tell the GPU's attention kernels their work. A table is a flat int32 matrix. None
// depends on a layer's heads or window, so one set serves a whole pass.
namespace rollmesh::kernels::gpu {

// Attention sums a sequence's keys in chunks that start at the multiples of this position, which
// lets many programs share one long sequence. Changing it changes the results' bits.
inline constexpr int64_t chunk_keys = 512;
// The most tokens of a tile of queries or keys. Every kernel's `block_keys` divides it.
inline constexpr int64_t tile_tokens = 64;
// The most decoding tokens for which one program reads the keys that they share.
inline constexpr int64_t max_sharing_tokens = 16;

using Table = std::vector<std::int32_t>;

// The positions of the tables in `AttentionMetadata`.
enum ForwardTable : std::uint8_t {
  key_list,
  prefill_tiles,
  decoded_tokens,
  decoded_chunks,
  bidirectional_ends
};
enum BackwardTable : std::uint8_t { all_query_tiles, all_key_tiles, key_readers };

// The tables of a forward pass. The "key list" is the KV slots of every segment in turn, and a
// segment's "offset" is where its slots begin in that list.
struct ForwardTables {
  explicit ForwardTables(std::span<const Segment> segments);

  // Grows the tables of a batch in which every segment has one query, to sizes that other batches
  // share, so that one CUDA graph serves them all. The added tokens have no keys.
  void pad_for_graph();

  static constexpr int64_t run_width = 3;
  static constexpr int64_t query_tile_width = 4;
  static constexpr int64_t decoded_width = 5;
  static constexpr int64_t chunk_width = 4;

  int64_t keys = 0;  // the length of the key list
  // A run of the key list: where it begins in the list, its first slot and its length.
  Table runs;
  // A tile of a segment with several queries: its first row, its number of tokens, the position of
  // its first token, and the offset.
  Table query_tiles;
  // For each row of the batch, its segment's length if that segment is bidirectional and has
  // several queries, and otherwise 0. It is empty if all entries would be 0.
  Table visible_ends;
  // A segment with one query: its row, its number of keys, the offset, and the index of the partial
  // sum of its first chunk. The last entry is the position inside a chunk up to which it shares
  // keys with other segments, or 0.
  Table decoded;
  // The first row only holds the number of further rows in use, out of `partial_sums`. Each is a
  // chunk, or the shared start of one: its first row in `decoded`, the number of tokens that read
  // it, and the positions at which it begins and ends.
  Table chunks = Table(chunk_width);
  int64_t partial_sums = 0;  // one for each chunk of each row of `decoded`
};

// The tables of a backward pass.
struct BackwardTables {
  explicit BackwardTables(std::span<const Segment> segments);

  static constexpr int64_t key_tile_width = 5;

  Table query_tiles;  // as in `ForwardTables`, but for all segments
  // A tile of a run of slots that the same segments read: its first slot, its number of slots, how
  // far into the run it begins, and the range of the run's rows in `readers`.
  Table key_tiles;
  // A segment that reads a run: its first row, its number of queries, and the position of its first
  // query, counted from the run's first key.
  Table readers;
};

}  // namespace rollmesh::kernels::gpu
