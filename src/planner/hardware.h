#pragma once

#include <limits>
#include <map>
#include <string>
#include <vector>

#include "schema/parallel/device_mesh.h"

namespace rollmesh::planner {

// The constants of a framework on a device. They are fitted or measured; these are the priors.
struct CostConstants {
  // Shares of a device's peak rates that are reached:
  double matmul_share = 0.75;  // by a product that is large on all sides
  double attention_share = 0.45;
  double memory_share = 0.8;
  double cache_share = 0.7;  // of the memory bandwidth, in reading keys and values
  double link_share = 0.65;
  double network_share = 0.7;
  // Work beside the large products:
  double matmul_edge = 100;     // a side of n costs as much as one of n and this
  double pointwise_passes = 3;  // over the activations of a layer, in a forward pass
  double score_bytes = 10;      // moved per score, where attention is not fused
  double logit_bytes = 10;      // moved per logit, each way
  double optimizer_bytes = 40;  // moved per weight
  // Fixed costs, in seconds:
  double layer_seconds = 4e-5;       // on the device, per forward pass
  double launch_seconds = 4e-4;      // the same on the host, which works ahead
  double launch_sum_seconds = 1e-4;  // added to that for each doubling of tp
  double hand_off_seconds = 3e-4;    // on the host, for a micro-batch that changes stage
  double token_seconds = 3e-5;       // per token that is drawn
  double update_seconds = 5e-4;      // per layer
  double link_latency = 5e-6;        // per doubling of the workers of a collective
  double network_latency = 2e-5;
  double gather_latency = 5e-6;  // per replica and layer, in sharing updated weights out
  // The shares of communication that arithmetic does not hide:
  double tp_exposed = 0.9;
  double dp_exposed = 0.4;
  // Memory, for other frameworks' runs. The engine's own is counted in `MemoryModel`.
  double weight_bytes = 6;  // with the gradient
  double state_bytes = 12;
  double activation_copies = 1.3;  // of what the engine saves
  double kept_logit_bytes = 4;
  double stream_copies = 2;  // whole ones, whatever the tp, per micro-batch in flight
  double spare_gib = 0.5;
  double head_spare_gib = 0.5;
  double cache_memory_share = 0.85;  // for weights and the KV cache
  // From this share of the memory on, the allocator frees and retries, and a tenth further on a
  // step takes this much longer.
  double crowded_share = 0.9;
  double crowded_slowdown = 0.1;
  // Each 0 or 1:
  double balances_stages = 0;      // the head counts in dealing the layers out
  double reports_first_stage = 0;  // its peak memory is that of rank 0
};

std::map<std::string, double> name_constants(const CostConstants& tuning);
// The priors, but for these.
CostConstants make_tuning(const std::map<std::string, double>& constants);

// A device and its kernels. Rates are per second, and links' are each way.
struct DeviceSpec {
  int64_t free_bytes = 0;
  int64_t efficient_tokens = 0;  // a larger micro-batch is no faster
  bool is_fused = false;         // operations hold little but their inputs and outputs
  double flops = 1;
  double bandwidth = 1;
  double link = 1;         // to a device of its node
  double network = 1;      // its share of its node's
  double host_link = 1;    // for offloading
  CostConstants training;  // and scoring
  CostConstants generation;
  bool is_exact = false;  // a token's results have the same bits in any batch
  // The engine sends pipeline activations and resharded weights as messages, which pass through
  // host memory. These are the rates that they reach. With 0, they travel as collectives do.
  double message_link = 0;
  double message_network = 0;
  // Its share of the host's free memory, which bounds what `offload` may pin there.
  double host_bytes = std::numeric_limits<double>::infinity();

  // The time to send that many bytes to one other device, of its node or of another.
  [[nodiscard]] double send_seconds(double bytes, bool is_far, const CostConstants& tuning) const;
};

// Nodes that are alike.
struct NodeGroup {
  DeviceSpec device;
  int64_t count = 1;
  int64_t size = 1;  // devices in each
};

// Workers are numbered through its nodes, in order.
using Cluster = std::vector<NodeGroup>;

int64_t count_workers(const Cluster& cluster);

// The workers of a collective.
struct CollectiveGroup {
  int64_t size = 1;
  int64_t per_node = 1;
};

// Where a layout's workers are, in a mesh that has `per_node` on each node.
struct CollectiveGroups {
  CollectiveGroups(const schema::MeshShape& shape, int64_t per_node);

  CollectiveGroup tp;
  CollectiveGroup dp;
  bool stages_are_apart;  // on different nodes
};

}  // namespace rollmesh::planner
