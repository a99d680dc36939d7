#pragma once

#include "model/weights/state_dict.h"

// Reads the quantised checkpoints in which some models are released. The engine computes with the
// dequantised values, and each worker dequantises only the slices that it holds.
namespace rollmesh::model {

// In both of these functions, `stored` must come from `open_tensor_files`. The result has each
// quantised tensor under the name and the shape of an unquantised checkpoint, and has no scales.
// Throws InputError for scales that are missing or do not fit their tensor.
//
// DeepSeek's format: NAME holds 8-bit floats, and NAME_scale_inv holds the factor of each block of
// `block_rows` by `block_columns` values. The last blocks may be smaller.
StateDict dequantize_fp8(const StateDict& stored, int64_t block_rows, int64_t block_columns);
// gpt-oss's format. For a tensor NAME of shape [experts, inputs, outputs], NAME_blocks is [experts,
// outputs, inputs / 32, 16], with two values in a byte. NAME_scales has each block's exponent.
StateDict dequantize_mxfp4(const StateDict& stored);

// Returns a rectangle of an unquantised tensor, in its stored dtype.
using ReadRect = std::function<Tensor(const StoredTensor&, const schema::Rect&)>;

// The part of `read_rect_into` for a tensor that has scales.
void dequantize_rect_into(const Tensor& to, const StoredTensor& tensor, const StoredScales& scales,
                          const schema::Rect& rect, const ReadRect& read);

}  // namespace rollmesh::model
