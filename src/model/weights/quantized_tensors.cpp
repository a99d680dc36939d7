#include "model/weights/quantized_tensors.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

#include <array>

#include "kernels/rounding.h"
#include "model/weights/tensor_file.h"

namespace rollmesh::model {
namespace {

constexpr int64_t mxfp4_block = 32;
// Values are dequantised this many at a time, so that the temporaries stay in the cache.
constexpr int64_t dequantized_per_step = int64_t{256} * 1024;

// Quantised tensors that take the place of their codes and scales in a state dict.
class DequantizedTensors {
 public:
  explicit DequantizedTensors(const StateDict& stored) : stored_(&stored) {
    for (const auto& [name, shape] : stored.shapes) others_[name] = name;
  }

  // Returns a stored tensor, which must have this shape and one of these dtypes, and leaves it out
  // of the result.
  StoredTensor take(const std::string& name, const schema::Shape& shape,
                    const std::vector<at::ScalarType>& dtypes) {
    if (others_.erase(name) == 0) refuse("the weights lack " + name);
    const TensorLocation location = stored_->locate(name);
    const std::optional<StoredTensor>& found = location.stored ? location.stored : location.codes;
    if (!found || std::ranges::count(dtypes, found->dtype) == 0)
      refuse(name + " has the wrong dtype");
    if (stored_->shapes.at(name) != shape) refuse(name + " has the wrong shape");
    return *found;
  }

  void add(const std::string& name, const StoredTensor& codes, const StoredScales& scales,
           at::ScalarType dtype) {
    if (others_.contains(name)) refuse("the weights hold " + name + " both quantised and not");
    shapes_[name] = scales.shape;
    tensors_[name] = {codes.file, codes.offset, scales.shape.back(), dtype, scales};
  }

  [[nodiscard]] StateDict result() const {
    return overlay(rename_tensors(*stored_, others_), make_stored_state_dict(shapes_, tensors_));
  }

  [[noreturn]] static void refuse(const std::string& fault) {
    throw InputError(fault +
                     " for config.json's quantization_config. Use the config.json and weights that "
                     "were saved together.");
  }

 private:
  const StateDict* stored_;
  std::map<std::string, std::string> others_;
  schema::TensorShapes shapes_;
  std::map<std::string, StoredTensor> tensors_;
};

// Decodes scales. One of a single byte is a power of two, whose exponent has a bias of 127.
Tensor decode_scales(const Tensor& scales) {
  if (scales.scalar_type() != at::kByte) return scales.to(at::kFloat);
  return scales.view(at::kFloat8_e8m0fnu).to(at::kFloat);
}

// The blocks of `size` indices that `range` touches.
Range covering_blocks(Range range, int64_t size) {
  return {range.first / size, ceil_div(range.end(), size) - (range.first / size)};
}

// For each index of `range`, its place among `covering_blocks`.
Tensor block_indices(Range range, int64_t size) {
  return at::arange(range.first, range.end(), at::kLong)
      .floor_divide_(size)
      .sub_(range.first / size);
}

Tensor read_fp8(const StoredTensor& tensor, const StoredScales& scales, const schema::Rect& rect,
                const ReadRect& read) {
  const int64_t block_rows = scales.block.at(0);
  const int64_t block_columns = scales.block.at(1);
  const Tensor factors =
      read({scales.file, scales.offset, ceil_div(tensor.columns, block_columns), scales.dtype},
           {covering_blocks(rect.rows, block_rows), covering_blocks(rect.columns, block_columns)});
  return read({tensor.file, tensor.offset, tensor.columns, at::kFloat8_e4m3fn}, rect)
      .to(at::kFloat)
      .mul_(decode_scales(factors)
                .index_select(1, block_indices(rect.columns, block_columns))
                .index_select(0, block_indices(rect.rows, block_rows)));
}

// For each byte, its two values: that of the low four bits and then that of the high four. Four
// bits are a sign, two bits of exponent and one of mantissa.
Tensor make_mxfp4_table() {
  constexpr std::array magnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  std::vector<float> values;
  for (unsigned byte = 0; byte < 256; ++byte) {
    for (const unsigned code : {byte % 16, byte / 16})
      values.push_back(code < 8 ? magnitudes.at(code) : -magnitudes.at(code - 8));
  }
  return at::tensor(values).view({-1, 2});
}

// `rect` is one of the matrix [experts * outputs, inputs], which is the order on the disk.
Tensor read_mxfp4(const StoredTensor& tensor, const StoredScales& scales, const schema::Rect& rect,
                  const ReadRect& read) {
  const int64_t inputs = scales.shape.at(1);
  const Range blocks = covering_blocks(rect.columns, mxfp4_block);
  const Tensor codes =
      read({tensor.file, tensor.offset, inputs / 2, at::kByte},
           {rect.rows, {blocks.first * mxfp4_block / 2, blocks.size * mxfp4_block / 2}});
  const Tensor exponents =
      read({scales.file, scales.offset, inputs / mxfp4_block, scales.dtype}, {rect.rows, blocks});
  return make_mxfp4_table()
      .index_select(0, codes.flatten().to(at::kInt))
      .view({rect.rows.size, blocks.size, mxfp4_block})
      .mul_(decode_scales(exponents).unsqueeze(2))
      .flatten(1)
      .narrow(1, rect.columns.first - (blocks.first * mxfp4_block), rect.columns.size)
      .to(tensor.dtype);
}

}  // namespace

StateDict dequantize_fp8(const StateDict& stored, int64_t block_rows, int64_t block_columns) {
  DequantizedTensors tensors(stored);
  for (const auto& [name, shape] : stored.shapes) {
    const std::optional<StoredTensor> codes = stored.locate(name).codes;
    if (!codes || codes->dtype != at::kFloat8_e4m3fn) continue;
    if (shape.size() != 2) DequantizedTensors::refuse(name + " has the wrong shape");
    const StoredTensor scales = tensors.take(
        name + "_scale_inv", {ceil_div(shape[0], block_rows), ceil_div(shape[1], block_columns)},
        {at::kFloat, at::kBFloat16, at::kHalf, at::kFloat8_e8m0fnu, at::kByte});
    tensors.add(name, tensors.take(name, shape, {codes->dtype}),
                {QuantizationFormat::fp8,
                 scales.file,
                 scales.offset,
                 scales.dtype,
                 shape,
                 {block_rows, block_columns}},
                at::kFloat);
  }
  return tensors.result();
}

StateDict dequantize_mxfp4(const StateDict& stored) {
  constexpr std::string_view suffix = "_blocks";
  DequantizedTensors tensors(stored);
  for (const auto& [key, shape] : stored.shapes) {
    if (!key.ends_with(suffix)) continue;
    if (shape.size() != 4) DequantizedTensors::refuse(key + " has the wrong shape");
    const std::string name = key.substr(0, key.size() - suffix.size());
    const StoredTensor codes =
        tensors.take(key, {shape[0], shape[1], shape[2], mxfp4_block / 2}, {at::kByte});
    const StoredTensor scales = tensors.take(name + "_scales", {shape[0], shape[1], shape[2]},
                                             {at::kByte, at::kFloat8_e8m0fnu});
    const schema::Shape values = {shape[0], shape[2] * mxfp4_block, shape[1]};
    // bfloat16 holds every such value exactly.
    tensors.add(name, codes,
                {QuantizationFormat::mxfp4,
                 scales.file,
                 scales.offset,
                 scales.dtype,
                 values,
                 {mxfp4_block, 1}},
                at::kBFloat16);
  }
  return tensors.result();
}

void dequantize_rect_into(const Tensor& to, const StoredTensor& tensor, const StoredScales& scales,
                          const schema::Rect& rect, const ReadRect& read) {
  if (scales.format == QuantizationFormat::fp8) {
    for (const schema::Rect& part : split_into_chunks(rect, dequantized_per_step))
      kernels::copy_weights(view_rect(to, rect, part), read_fp8(tensor, scales, part, read));
    return;
  }
  // The rows of `rect` are the inputs of one expert after another, and its columns are the outputs.
  const int64_t inputs = scales.shape.at(1);
  const Range experts = covering_blocks(rect.rows, inputs);
  for (int64_t expert = experts.first; expert < experts.end(); ++expert) {
    const Range rows = intersect(rect.rows, Range{expert * inputs, inputs});
    const schema::Rect on_disk = {
        {(expert * tensor.columns) + rect.columns.first, rect.columns.size},
        {rows.first - (expert * inputs), rows.size}};
    const Tensor transposed = view_rect(to, rect, {rows, rect.columns}).t();
    for (const schema::Rect& part : split_into_chunks(on_disk, dequantized_per_step)) {
      kernels::copy_weights(view_rect(transposed, on_disk, part),
                            read_mxfp4(tensor, scales, part, read));
    }
  }
}

}  // namespace rollmesh::model
