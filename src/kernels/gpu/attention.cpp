#include <cmath>
#include <numbers>

#include "base/error.h"
#include "kernels/gpu/attention_tables.h"
#include "kernels/gpu/kernels.h"

namespace rollmesh::kernels::gpu {
namespace {

constexpr int64_t max_head_size = 512;
constexpr int64_t no_window = 1U << 30U;
// The programs that sum the chunks of a decoding batch. They are enough to fill any GPU.
constexpr int64_t max_chunk_programs = 2048;

// What the attention kernels know about a layer.
struct AttentionLayer {
  AttentionLayer(const Tensor& queries, const KeyValues& kv, int64_t window)
      : queries(queries.to(kv.keys.dtype()).contiguous()),
        kv(kv),
        heads(queries.size(1)),
        kv_heads(kv.keys.size(0)),
        group(heads / kv_heads),
        slots(kv.keys.size(1)),
        size(kv.keys.size(2)),
        window(window > 0 ? std::min(window, no_window) : no_window),
        scale(static_cast<float>(std::numbers::log2e / std::sqrt(real(size)))),
        block_size(block_for(size, 16)),
        tile(kv.keys.scalar_type() == at::kBFloat16 ? concat("bf16 ", block_for(size, 64).value)
                                                    : "fp32") {
    TORCH_CHECK(kv.keys.is_contiguous() && kv.values.is_contiguous());
    if (size > max_head_size) {
      throw InputError(concat("the model's heads have size ", size,
                              ", but the GPU kernels take at most ", max_head_size,
                              ". Set `kernels: reference`."));
    }
  }

  // One program for each block of the rows of each tile of queries, and for each KV head.
  [[nodiscard]] Runtime::MakeGrid query_grid(const Tensor& tiles) const {
    return [this, count = tiles.numel() / ForwardTables::query_tile_width](const Tile& sizes) {
      return Grid{count, ceil_div(tile_tokens * group, sizes.at("block_rows")), kv_heads};
    };
  }

  // A kernel's own arguments, between the layer's tensors and its sizes.
  [[nodiscard]] std::vector<Argument> arguments(std::vector<Argument> own) const {
    own.insert(own.begin(), {{"queries", queries}, {"keys", kv.keys}, {"values", kv.values}});
    own.insert(own.end(), {{"kv_heads", kv_heads},
                           {"group", group},
                           {"cache_slots", slots},
                           {"window", window},
                           {"scale", scale},
                           {"size", Constant{size}},
                           {"block_size", block_size}});
    return own;
  }

  Tensor queries;  // in the cache's dtype
  KeyValues kv;
  int64_t heads;
  int64_t kv_heads;
  int64_t group;
  int64_t slots;
  int64_t size;
  int64_t window;
  float scale;
  Constant block_size;
  std::string tile;  // the end of the tile's name
};

// A batch without bidirectional segments has no such table, and gets kernels without that case.
Tensor find_visible_ends(const AttentionMetadata& metadata) {
  return metadata.tables.size() > bidirectional_ends ? metadata.tables[bidirectional_ends]
                                                     : Tensor();
}

}  // namespace

AttentionMetadata Kernels::plan_attention(std::vector<Segment> segments) const {
  ForwardTables tables(segments);
  AttentionMetadata metadata = {std::move(segments)};
  if (tables.query_tiles.empty()) {
    tables.pad_for_graph();
    metadata.graph_rows = std::ssize(tables.decoded) / ForwardTables::decoded_width;
  }
  const Tensor key_slots = empty({tables.keys}, at::kInt);
  runtime_->launch("attention.list_key_slots", "key slots",
                   Grid{std::ssize(tables.runs) / ForwardTables::run_width},
                   {{"runs", upload(tables.runs)}, {"key_slots", key_slots}});
  metadata.tables = {key_slots, upload(tables.query_tiles), upload(tables.decoded),
                     upload(tables.chunks)};
  if (!tables.visible_ends.empty()) metadata.tables.push_back(upload(tables.visible_ends));
  return metadata;
}

const std::vector<Tensor>& Kernels::find_backward_tables(const AttentionMetadata& metadata) const {
  std::vector<Tensor>& tables = metadata.backward_tables;
  if (tables.empty()) {
    const BackwardTables host(metadata.segments);
    tables = {upload(host.query_tiles), upload(host.key_tiles), upload(host.readers)};
  }
  return tables;
}

Tensor Kernels::attention(const Tensor& queries, const KeyValues& kv,
                          const AttentionMetadata& metadata,
                          const AttentionOptions& options) const {
  const Tensor output = empty(queries.sizes(), kv.keys.scalar_type());
  if (output.numel() == 0) return output;
  const AttentionLayer layer(queries, kv, options.window);
  const std::vector<Tensor>& tables = metadata.tables;
  const auto make_scratch = [&](int64_t sums) {
    return std::pair(empty({sums, layer.heads, 2}, at::kFloat),
                     empty({sums, layer.heads, layer.size}, at::kFloat));
  };

  if (tables[prefill_tiles].numel() > 0) {
    const bool has_chunks = std::ranges::any_of(
        metadata.segments, [](const Segment& segment) { return segment.length() > chunk_keys; });
    const auto [statistics, partials] = make_scratch(has_chunks ? queries.size(0) : 0);
    runtime_->launch("attention.prefill_attention", "attention " + layer.tile,
                     layer.query_grid(tables[prefill_tiles]),
                     layer.arguments({{"output", output},
                                      {"statistics", statistics},
                                      {"partials", partials},
                                      {"key_slots", tables[key_list]},
                                      {"query_tiles", tables[prefill_tiles]},
                                      {"visible_ends", find_visible_ends(metadata)},
                                      {"sinks", options.sinks.value},
                                      {"chunk_keys", Constant{chunk_keys}}}));
  }

  // The table may be padded beyond the queries, if they are not a graph's.
  const int64_t tokens =
      std::min(tables[decoded_tokens].numel() / ForwardTables::decoded_width, queries.size(0));
  if (tokens == 0) return output;
  const int64_t sums = (tables[decoded_chunks].numel() / ForwardTables::chunk_width) - 1;
  const auto [statistics, partials] = make_scratch(sums);
  runtime_->launch("attention.decode_attention_chunks", "decoding " + layer.tile,
                   Grid{std::min(sums * layer.kv_heads, max_chunk_programs)},
                   layer.arguments({{"statistics", statistics},
                                    {"partials", partials},
                                    {"key_slots", tables[key_list]},
                                    {"decoded", tables[decoded_tokens]},
                                    {"chunks", tables[decoded_chunks]},
                                    {"chunk_keys", Constant{chunk_keys}}}));
  runtime_->launch("attention.decode_attention_merge", "decoding " + layer.tile,
                   Grid{tokens, layer.kv_heads},
                   layer.arguments({{"output", output},
                                    {"statistics", statistics},
                                    {"partials", partials},
                                    {"key_slots", tables[key_list]},
                                    {"decoded", tables[decoded_tokens]},
                                    {"sinks", options.sinks.value},
                                    {"chunk_keys", Constant{chunk_keys}}}));
  return output;
}

AttentionGrads Kernels::attention_backward(const Tensor& dy, const Tensor& output,
                                           const Tensor& queries, const KeyValues& kv,
                                           const AttentionMetadata& metadata,
                                           const AttentionOptions& options) const {
  const auto zeros = [&] { return empty(kv.keys.transpose(0, 1).sizes(), at::kFloat).zero_(); };
  AttentionGrads grads = {empty(queries.sizes(), kv.keys.scalar_type()), zeros(), zeros()};
  if (queries.numel() == 0) return grads;
  const std::vector<Tensor>& tables = find_backward_tables(metadata);
  const AttentionLayer layer(queries, kv, options.window);
  const Tensor output_grad = dy.to(kv.keys.dtype()).contiguous();
  const Tensor statistics = empty({queries.size(0), layer.heads, 2}, at::kFloat);
  runtime_->launch("attention_backward.attention_query_grads", "query grads " + layer.tile,
                   layer.query_grid(tables[all_query_tiles]),
                   layer.arguments({{"dy", output_grad},
                                    {"output", output.contiguous()},
                                    {"query_grads", grads.queries},
                                    {"statistics", statistics},
                                    {"key_slots", metadata.tables[key_list]},
                                    {"query_tiles", tables[all_query_tiles]},
                                    {"visible_ends", find_visible_ends(metadata)},
                                    {"sinks", options.sinks.value}}));
  if (options.sinks.grad.defined()) {
    // The statistics are each query's log-sum-exp in base 2, and its dy . output.
    const Tensor probs =
        (options.sinks.value * std::numbers::log2e - statistics.select(2, 0)).exp2_();
    options.sinks.grad.sub_(probs.mul_(statistics.select(2, 1)).sum(0));
  }
  runtime_->launch(
      "attention_backward.attention_key_grads", "key grads " + layer.tile,
      [&](const Tile& tile) {
        return Grid{tables[all_key_tiles].numel() / BackwardTables::key_tile_width * layer.kv_heads,
                    tile_tokens / tile.at("block_keys")};
      },
      layer.arguments({{"dy", output_grad},
                       {"key_grads", grads.keys},
                       {"value_grads", grads.values},
                       {"statistics", statistics},
                       {"key_tiles", tables[all_key_tiles]},
                       {"readers", tables[key_readers]},
                       {"visible_ends", find_visible_ends(metadata)}}));
  return grads;
}

}  // namespace rollmesh::kernels::gpu
