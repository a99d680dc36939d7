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
  bool has_turns = false;  // a sample that stops is answered, and may go on
};

// The tokens that follow a turn, outside the mask. With none, the sample ends.
struct Reply {
  int64_t request = 0;
  int64_t sample = 0;
  std::vector<spec::Token> tokens;
};

// Who answers turns. Of a stage's workers, only the first need hear the replies.
struct Partner {
  std::function<void(int64_t request, const spec::Turn&)> ask;
  std::function<std::vector<Reply>(Seconds timeout)> listen;
};

ROLLMESH_JSON(Reply, request, sample, tokens)

// Fills groups with samples. A token's noise depends on (seed, step, row, sample, position) alone.
//
// The stages form a ring, round which as many passes go as there are stages. The last one
// schedules: it draws a pass's tokens, and sends a new pass to the first in its place.
class Generator {
 public:
  // `keep_sets` records what truncation left at each token, which training needs. Only stop
  // strings need `decode`.
  Generator(const model::Decoder& decoder, const spec::Layout& layout, Sampling sampling,
            bool keep_sets, Decode decode = {});

  using Deliver = std::function<void(spec::Group)>;

  void add(spec::Group group);
  // All of a replica's workers call it, with the same groups. It ends when those are done or the
  // command is cancelled, and the last stage delivers each as it is completed. The KV cache exists
  // only meanwhile, so that other calls have its memory in between.
  void run(Deliver deliver, Partner partner = {});

 private:
  struct Owner {
    int64_t request;
    int64_t sample;
  };

  // A pass that is on its way through the stages.
  struct Flight {
    model::Pass pass;
    std::vector<model::Draw> draws;
    std::vector<Owner> owners;
  };

  // Each takes or returns what goes round the stages.
  [[nodiscard]] comm::Message launch();
  [[nodiscard]] comm::Message carry(comm::Message message, const model::Cache& cache) const;
  void land(const comm::Message& message, const model::Cache& cache);
  void hear_replies();
  void report(const Owner& owner, bool ends, int64_t given = 0);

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
  std::deque<Flight> flights_;
  std::map<int64_t, spec::Group> groups_;  // by request
  int64_t requests_ = 0;
  Deliver deliver_;
  Partner partner_;
  int64_t unanswered_ = 0;
  bool is_starved_ = false;  // the newest launch found nothing to feed
};

}  // namespace rollmesh::generate
