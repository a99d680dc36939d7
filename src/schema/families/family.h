#pragma once

#include <map>
#include <string>
#include <vector>

#include "schema/model/hf_config.h"
#include "schema/model/model_spec.h"

namespace rollmesh::schema {

// The parts of a decoder that have weights.
enum class Role {
  embedding,
  positions,
  attention_norm,
  qkv,
  query_norm,
  key_norm,
  attention_out,
  mlp_norm,
  mlp_in,
  mlp_out,
  final_norm,
  head,
  score,  // a scalar head
};

// How a family's checkpoints name their tensors.
struct Names {
  std::string body;    // the prefix of all but the head; some checkpoints leave it out
  std::string layers;  // followed by the layer's number
  // Several modules under one role are stacked into one matrix, in this order.
  std::map<Role, std::vector<std::string>> modules;
  std::vector<std::string> buffers;  // endings of stored tensors that are not weights
  bool transposed = false;           // the layers' matrices are stored as [inputs, outputs]
};

struct Family {
  std::string model_type;
  std::string architecture;
  std::string classifier;  // the architecture with a scalar head
  ModelSpec (*describe)(const HfConfig&);
  Names names;
};

// Throws InputError for a family that we do not compute.
const Family& find_family(const std::string& model_type);

// Throws InputError, naming the key, for any feature that we do not compute.
ModelSpec describe(const HfConfig& config);

}  // namespace rollmesh::schema
