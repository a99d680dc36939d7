#pragma once

#include <limits>
#include <map>
#include <string>
#include <vector>

#include "base/quantization.h"
#include "schema/parallel/device_mesh.h"

namespace rollmesh::planner {

// The cost model's constants for one framework on one kind of device. They are measured, or fitted
// to published runs. The defaults are the priors for that fit.
struct CostConstants {
  // The fractions of the device's peak rates that are reached:
  double matmul_share = 0.75;  // by a matmul whose dimensions are all large
  double attention_share = 0.45;
  double memory_share = 0.8;
  double cache_share = 0.7;  // of the memory bandwidth, when reading the KV cache
  double link_share = 0.65;
  double network_share = 0.7;
  // Overheads beyond the arithmetic of large matmuls:
  double matmul_edge = 100;     // a dimension of n adds matmul_edge / n to the relative cost
  double pointwise_passes = 3;  // memory passes over a layer's activations, per forward pass
  double score_bytes = 10;      // memory traffic per attention score, if attention is not fused
  double logit_bytes = 10;      // memory traffic per logit, forward and again backward
  double optimizer_bytes = 40;  // memory traffic per parameter in an optimiser step
  // Fixed costs, in seconds:
  double layer_seconds = 4e-5;       // device time per layer and forward pass
  double launch_seconds = 4e-4;      // host time per layer and forward pass; overlaps the device's
  double launch_sum_seconds = 1e-4;  // added to `launch_seconds` for each doubling of tp
  double hand_off_seconds = 3e-4;    // host time to send a micro-batch to the next stage
  double token_seconds = 3e-5;       // per sampled token
  double update_seconds = 5e-4;      // per layer and optimiser step
  double link_latency = 5e-6;        // per doubling of a collective's size, within a node
  double network_latency = 2e-5;     // per doubling of a collective's size, across nodes
  double gather_latency = 5e-6;      // per replica and layer, to all-gather updated weights
  // The fractions of communication that do not overlap with computation:
  double tp_exposed = 0.9;
  double dp_exposed = 0.4;
  // The remaining constants are only for other frameworks' published runs, and mostly describe
  // their memory. `MemoryModel` counts the engine's own memory.
  double weight_bytes = 6;           // per parameter, with its gradient
  double state_bytes = 12;           // optimiser state per parameter
  double activation_copies = 1.3;    // saved activations, relative to the engine's
  double kept_logit_bytes = 4;       // memory per logit of a micro-batch
  double stream_copies = 2;          // unsharded residual copies per micro-batch in flight
  double spare_gib = 0.5;            // fixed overhead on each device
  double head_spare_gib = 0.5;       // further overhead on the stage with the head
  double cache_memory_share = 0.85;  // the fraction of memory for weights and the KV cache
  // Above `crowded_share` of the memory, the allocator starts to free and retry. The slowdown grows
  // linearly, and reaches `crowded_slowdown` when another tenth of the memory is used. It is 0
  // unless a framework's memory has been measured, since the prediction is otherwise too rough.
  double crowded_share = 0.9;
  double crowded_slowdown = 0;
  // Flags, each 0 or 1:
  double balances_stages = 0;      // the head's cost counts when layers are assigned to stages
  double reports_first_stage = 0;  // the published peak memory is that of rank 0
};

std::map<std::string, double> constants_to_map(const CostConstants& constants);
// Returns the default constants, with the named ones replaced.
CostConstants constants_from_map(const std::map<std::string, double>& overrides);

// A device and its kernels. Rates are per second, and link rates are bytes in each direction.
struct DeviceSpec {
  int64_t free_bytes = 0;
  int64_t efficient_tokens = 0;  // a larger micro-batch is no faster
  bool is_fused = false;         // operations need little memory beyond their inputs and outputs
  double flops = 1;
  double bandwidth = 1;    // of device memory
  double link = 1;         // to another device of the same node
  double network = 1;      // this device's share of the node's network bandwidth
  double host_link = 1;    // between device and host memory, for offloading
  CostConstants training;  // also used for scoring
  CostConstants generation;
  bool is_exact = false;  // whether the kernels are batch-invariant
  // The rates of point-to-point messages within a node and across nodes. The engine sends pipeline
  // activations and resharded weights this way, through a `comm::TensorChannel`. A rate of 0 means
  // that `link` or `network` applies instead.
  double message_link = 0;
  double message_network = 0;
  // This device's share of the free host memory, which bounds how much may be offloaded.
  double host_bytes = std::numeric_limits<double>::infinity();
  // Whether activations, other than the residual stream and the logits, have the weights' dtype.
  // Otherwise all are counted as float32.
  bool rounds_activations = false;
  // How many of a group's samples share one read of their prompt's keys in a decoding step.
  double samples_per_prompt_read = std::numeric_limits<double>::infinity();
  bool has_graphs = false;    // decoding replays CUDA graphs
  bool is_dedicated = false;  // no other program is expected to need the device's memory
  // These two are the kernels' `HeadChunks`.
  int64_t head_chunk_tokens = 192;
  int64_t head_chunks = 1;
  bool has_fused_entropy = false;  // entropies and their gradient need no memory of their own
  bool stores_masks = false;       // sampling masks stay in the device's memory where they can
  // For the tuned CPU kernels, their threads and `Kernels::attention_panel`. Otherwise 0.
  int64_t threads = 0;
  int64_t attention_panel = 0;
  // How many times faster the arithmetic of a forward matmul is if its weights are quantised.
  double int8_speedup = 1;
  double int4_speedup = 1;
  // The memory traffic of a GPU's share of the host's cores, when they run the optimiser.
  double host_bandwidth = 50e9;
  // On CPUs, a tp rank sends its whole partial sum to each of the others, at this rate. A rate of 0
  // means that tp uses collectives over `link`.
  double sum_link = 0;

  [[nodiscard]] double speedup(Quantization format) const {
    if (format == Quantization::none) return 1;
    return format == Quantization::int8 ? int8_speedup : int4_speedup;
  }
  // Returns the seconds to send `bytes` to one other device.
  [[nodiscard]] double send_seconds(double bytes, bool crosses_nodes,
                                    const CostConstants& constants) const;
};

// A number of identical nodes.
struct NodeGroup {
  DeviceSpec device;
  int64_t count = 1;
  int64_t size = 1;  // devices per node
};

// Ranks are assigned node by node, in this order.
using Cluster = std::vector<NodeGroup>;

int64_t count_workers(const Cluster& cluster);

// The number of workers in a collective, and how many of them share a node.
struct CollectiveGroup {
  int64_t size = 1;
  int64_t per_node = 1;
};

// How a mesh's process groups and pipeline stages lie across nodes, given `per_node` workers on
// each node.
struct CollectiveGroups {
  CollectiveGroups(const schema::MeshShape& shape, int64_t per_node);

  CollectiveGroup tp;
  CollectiveGroup cp;
  CollectiveGroup dp;  // with cp folded in
  CollectiveGroup ep;
  CollectiveGroup expert_dp;
  bool stages_are_apart;  // whether a pipeline spans several nodes
};

}  // namespace rollmesh::planner
