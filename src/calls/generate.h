#pragma once

#include "calls/mirror.h"
#include "flow/task.h"

namespace rollmesh::calls {

// A `turn` item. Its sample rests until `reply` has been called with the tokens that follow it.
struct Question {
  spec::Turn turn;
  std::function<void(std::vector<spec::Token>)> reply;
};

// Where the ids go that top-k and top-p kept, which training needs.
enum class Keep { nowhere, on_workers, here };

// Turns a `batch` into a `group` per prompt, each sent on as soon as its replica has completed it,
// and then sends `sampled`. It spends a `weights` credit on each batch that the workers keep.
class Generate final : public flow::Task {
 public:
  Generate(const Mirror& sampler, generate::Sampling sampling, Keep keep);

  void fire(flow::Ports& ports) override;

 private:
  [[nodiscard]] control::Future start(const spec::Batch& batch) const;

  const Mirror& sampler_;
  generate::Sampling sampling_;
  Keep keep_;
  std::optional<control::Future> groups_;  // of the current batch
  int64_t sent_ = 0;
  Stopwatch since_sent_;
};

control::Calls generate_calls(Host& host);

}  // namespace rollmesh::calls
