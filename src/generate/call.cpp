#include "generate/call.h"

#include <algorithm>
#include <utility>

#include "base/stopwatch.h"

namespace rollmesh::generate {

void GenerateCall::fire(flow::Ports& ports) {
  const Stopwatch watch;
  if (unsent_ == 0) {
    auto& [step, prompts] = ports.peek<spec::Batch>(spec::items::batch);
    for (spec::Prompt& prompt : prompts) {
      generator_.add({.step = step,
                      .index = unsent_++,
                      .batch_size = std::ssize(prompts),
                      .prompt = std::move(prompt),
                      .samples = {}});
    }
  }
  if (done_.empty()) std::ranges::move(generator_.advance(), std::back_inserter(done_));
  seconds_ += watch.seconds();
  if (done_.empty()) return;

  done_.front().generate_seconds = std::exchange(seconds_, 0);
  ports.emit(spec::items::group, std::move(done_.front()));
  done_.pop_front();
  if (--unsent_ > 0) return;
  ports.drop(spec::items::batch);
  if (for_training_) ports.drop(spec::items::weights);
}

}  // namespace rollmesh::generate
