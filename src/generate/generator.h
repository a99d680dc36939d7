#pragma once

#include <functional>
#include <map>
#include <vector>

#include "generate/scheduler.h"
#include "model/head.h"
#include "spec/rollout.h"

namespace rollmesh::generate {

// The text of each list of tokens, special ones included.
using Decode =
    std::function<std::vector<std::string>(const std::vector<std::vector<spec::Token>>&)>;

struct Sampling {
  int64_t seed = 0;
  int64_t samples = 1;
  int64_t max_new_tokens = 1;
  model::Distribution distribution;
  std::vector<spec::Token> end_ids;
  std::vector<std::string> stops;
};

// Fills groups with samples. A token's noise depends on (seed, step, row, sample, position) alone.
class Generator {
 public:
  // `keep_sets` records what truncation left at each token, which training needs. Only stop
  // strings need `decode`.
  Generator(const model::Decoder& decoder, const spec::Layout& layout, Sampling sampling,
            bool keep_sets, Decode decode = {});

  void add(spec::Group group);
  [[nodiscard]] bool is_idle() const { return scheduler_.is_idle(); }

  // Runs one pass of the model, and returns the groups that it completed. The KV cache exists only
  // while there is work, so that other calls have its memory in between.
  std::vector<spec::Group> advance();

 private:
  struct Owner {
    int64_t request;
    int64_t sample;
  };

  spec::Sample& sample_of(const Owner& owner);
  void append(const std::vector<Owner>& owners, model::Drawn drawn);
  std::vector<bool> find_stops(const std::vector<Owner>& owners);

  const model::Decoder& decoder_;
  model::Head head_;
  Sampling sampling_;
  bool keep_sets_;
  Decode decode_;
  int64_t cache_tokens_;
  Scheduler scheduler_;
  model::Cache cache_;
  std::map<int64_t, spec::Group> groups_;  // by request
  int64_t requests_ = 0;
};

}  // namespace rollmesh::generate
