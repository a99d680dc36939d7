#include <numbers>

#include "base/error.h"
#include "kernels/gpu/attention_tables.h"
#include "kernels/gpu/kernels.h"

namespace rollmesh::kernels::gpu {
namespace {

constexpr int64_t max_latent_size = 512;
constexpr int64_t max_rope_size = 64;

// What the kernels of latent attention know about a layer.
struct LatentLayer {
  LatentLayer(const LatentQueries& given, const Tensor& cache)
      : queries{given.latent.to(cache.dtype()).contiguous(),
                given.rope.to(cache.dtype()).contiguous(), given.scale},
        cache(cache),
        heads(given.latent.size(1)),
        latent_size(given.latent.size(2)),
        rope_size(given.rope.size(2)) {
    TORCH_CHECK(cache.is_contiguous());
    if (latent_size > max_latent_size || rope_size > max_rope_size) {
      throw InputError(concat("the model's latent and rotated key have sizes ", latent_size,
                              " and ", rope_size, ", but the GPU kernels take at most ",
                              max_latent_size, " and ", max_rope_size,
                              ". Set `kernels: reference`."));
    }
  }

  // One program for each token of the tiles and each of the `decoded` tokens, and each block of
  // heads.
  [[nodiscard]] Runtime::MakeGrid token_grid(const Tensor& tiles, int64_t decoded) const {
    return [this, tokens = count_tiled(tiles) + decoded](const Tile& sizes) {
      return Grid{tokens, ceil_div(heads, sizes.at("block_rows"))};
    };
  }

  [[nodiscard]] static int64_t count_tiled(const Tensor& tiles) {
    return tiles.numel() / ForwardTables::query_tile_width * tile_tokens;
  }

  // A kernel's own arguments, between the layer's tensors and its sizes.
  [[nodiscard]] std::vector<Argument> arguments(std::vector<Argument> own) const {
    own.insert(
        own.begin(),
        {{"latent_queries", queries.latent}, {"rope_queries", queries.rope}, {"cache", cache}});
    own.insert(own.end(), {{"heads", heads},
                           {"scale", static_cast<float>(std::numbers::log2e * queries.scale)},
                           {"latent_size", Constant{latent_size}},
                           {"rope_size", Constant{rope_size}},
                           {"block_latent", block_for(latent_size, 16)},
                           {"block_rope", block_for(rope_size, 16)}});
    return own;
  }

  LatentQueries queries;  // in the cache's dtype
  Tensor cache;
  int64_t heads;
  int64_t latent_size;
  int64_t rope_size;
};

}  // namespace

Tensor Kernels::head_linear(const Tensor& x, const Tensor& weight) const {
  const Tensor converted = x.to(weight.dtype());
  const Tensor input = converted.stride(2) == 1 ? converted : converted.contiguous();
  const int64_t rows = x.size(0);
  const int64_t heads = x.size(1);
  const int64_t outputs = weight.size(1);
  const bool is_transposed = weight.stride(2) != 1;
  const Tensor y = empty({rows, heads, outputs}, weight.scalar_type());
  runtime_->launch("latent_attention.head_linear", concat("heads ", dtype_name(weight)),
                   [&](const Tile& tile) {
                     return Grid{ceil_div(rows, tile.at("block_rows")),
                                 ceil_div(outputs, tile.at("block_outputs")), heads};
                   },
                   {{"x", input},
                    {"weight", weight},
                    {"y", y},
                    {"rows", rows},
                    {"outputs", Size{outputs}},
                    {"inputs", Size{x.size(2)}},
                    {"x_row_stride", Size{input.stride(0)}},
                    {"x_head_stride", Size{input.stride(1)}},
                    {"weight_head_stride", Size{weight.stride(0)}},
                    {"weight_stride", Size{weight.stride(is_transposed ? 2 : 1)}},
                    {"is_transposed", Constant{is_transposed ? 1 : 0}}});
  return y;
}

void Kernels::write_kv_cache(const Tensor& x, const Tensor& slots, const Tensor& cache) const {
  TORCH_CHECK(cache.is_contiguous());
  runtime_->launch("latent_attention.write_cache", "elementwise", Grid{x.size(0), x.size(1)},
                   {{"x", x.contiguous()},
                    {"slots", slots},
                    {"cache", cache},
                    {"cache_slots", cache.size(1)},
                    {"size", Size{x.size(2)}}});
}

Tensor Kernels::latent_attention(const LatentQueries& queries, const Tensor& cache,
                                 const AttentionMetadata& metadata) const {
  const Tensor output = empty(queries.latent.sizes(), cache.scalar_type());
  if (output.numel() == 0) return output;
  const LatentLayer layer(queries, cache);
  const std::vector<Tensor>& tables = metadata.tables;
  // The table may be padded beyond the queries, if they are not a graph's.
  const int64_t decoded =
      std::min(tables[decoded_tokens].numel() / ForwardTables::decoded_width, output.size(0));
  runtime_->launch(
      "latent_attention.latent_attention", concat("latent ", dtype_name(cache)),
      layer.token_grid(tables[prefill_tiles], decoded),
      layer.arguments({{"output", output},
                       {"key_slots", tables[key_list]},
                       {"query_tiles", tables[prefill_tiles]},
                       {"decoded", tables[decoded_tokens]},
                       {"tiled_tokens", LatentLayer::count_tiled(tables[prefill_tiles])},
                       {"tile_tokens", Constant{tile_tokens}}}));
  return output;
}

LatentAttentionGrads Kernels::latent_attention_backward(const Tensor& dy, const Tensor& output,
                                                        const LatentQueries& queries,
                                                        const Tensor& cache,
                                                        const AttentionMetadata& metadata) const {
  LatentAttentionGrads grads = {empty(queries.latent.sizes(), cache.scalar_type()),
                                empty(queries.rope.sizes(), at::kFloat),
                                empty(cache.transpose(0, 1).sizes(), at::kFloat).zero_()};
  if (dy.numel() == 0) return grads;
  const std::vector<Tensor>& tables = find_backward_tables(metadata);
  const LatentLayer layer(queries, cache);
  const Tensor output_grad = dy.to(cache.dtype()).contiguous();
  const Tensor statistics = empty({dy.size(0), layer.heads, 2}, at::kFloat);
  const std::string tile = concat("latent grads ", dtype_name(cache));
  runtime_->launch("latent_attention.latent_query_grads", tile,
                   layer.token_grid(tables[all_query_tiles], 0),
                   layer.arguments({{"dy", output_grad},
                                    {"output", output.contiguous()},
                                    {"latent_grads", grads.latent},
                                    {"rope_grads", grads.rope},
                                    {"statistics", statistics},
                                    {"key_slots", metadata.tables[key_list]},
                                    {"query_tiles", tables[all_query_tiles]},
                                    {"tile_tokens", Constant{tile_tokens}}}));
  runtime_->launch(
      "latent_attention.latent_cache_grads", tile,
      [&](const Tile& sizes) {
        return Grid{tables[all_key_tiles].numel() / BackwardTables::key_tile_width,
                    tile_tokens / sizes.at("block_keys")};
      },
      layer.arguments({{"dy", output_grad},
                       {"cache_grads", grads.cache},
                       {"statistics", statistics},
                       {"key_tiles", tables[all_key_tiles]},
                       {"readers", tables[key_readers]}}));
  return grads;
}

}  // namespace rollmesh::kernels::gpu
