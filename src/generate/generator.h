#pragma once

#include <functional>
#include <map>
#include <vector>

#include "generate/errand.h"
#include "generate/sampling.h"
#include "generate/scheduler.h"

namespace rollmesh::generate {

// A group to fill, with settings of its own.
struct Order {
  spec::Group group;  // its samples may have begun
  std::shared_ptr<const Sampling> sampling;
  std::vector<bool> has_ended = {};  // for each that has
  int64_t adapter = 0;
  Handover handover = Handover::none;
  int64_t cache_scope = 0;
};

// A server's side of a generator that never ends. But for the keys, only the last stage is asked.
class Attendant {
 public:
  enum class Ending { done, handed_over, cancelled, not_finite };

  // Between passes, when orders may be added and cancelled. It may wait if nothing `is_running`.
  virtual void attend(bool is_running) = 0;
  // Its first pass is next, and skips the `known` tokens of the prompt.
  virtual void begin(int64_t request, int64_t known) = 0;
  // Of the sample's newest token.
  virtual void hear(int64_t request, int64_t index, const spec::Sample& sample, bool ends,
                    const model::Marks& alternatives) = 0;
  virtual void have_imported(int64_t request) = 0;
  // No pass in flight has to do with it any more.
  virtual void end(int64_t request, Ending ending) = 0;

  // On every worker.
  virtual void import_keys(const Errand::Move& move, const model::Cache& cache) = 0;
  virtual void export_keys(const Errand::Move& move, const model::Cache& cache) = 0;

 protected:
  ~Attendant() = default;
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

// Fills groups with samples.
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
  void write_into(model::Memo& memo) { memo_ = &memo; }
  // All of a replica's workers call it, with the same groups. It ends when those are done or the
  // command is cancelled, and the last stage delivers each as it is completed. The KV cache exists
  // only meanwhile, so that other calls have its memory in between.
  void run(Deliver deliver, Partner partner = {});

  // In place of those two. Adapter 1 is the first of `adapters`, whose base the decoder is.
  void serve(Attendant& attendant, std::vector<const model::Decoder*> adapters);
  void add(int64_t request, Order order);
  void cancel(int64_t request, Attendant::Ending ending = Attendant::Ending::cancelled);
  [[nodiscard]] int64_t pages_in_use() const { return scheduler_.pages_in_use(); }

 private:
  struct Entry {
    Order order;
    bool has_begun = false;
    int64_t works = 0;  // in the passes that are in flight
    std::optional<Attendant::Ending> ending = {};
  };

  struct Owner {
    int64_t request;
    int64_t sample;
  };

  // What lasts for one run.
  struct Run {
    Run(const model::Decoder& decoder, int64_t slots, const model::Memo* memo)
        : cache(decoder.make_cache(slots)), forward(decoder.make_forward(cache, memo)) {}
    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;

    model::Cache cache;
    model::Decoder::Forward forward;
  };

  // A pass that is on its way through the stages.
  struct Flight {
    Errand errand;
    std::vector<int64_t> requests;  // of each work
    std::vector<model::Draw> draws;
    std::vector<Owner> owners;
  };

  void go_round(const std::function<bool()>& goes_on);
  void load(Flight& flight, Work work);
  [[nodiscard]] model::Pass make_pass(const Errand& errand) const;
  // Each takes or returns what goes round the stages: an errand, and its stream once embedded.
  [[nodiscard]] comm::Message launch();
  [[nodiscard]] comm::Message carry(comm::Message message, const Run& run) const;
  void land(const comm::Message& message, const Run& run);
  [[nodiscard]] model::Tensor run_errand(const Errand& errand, const comm::Message& message,
                                         const Run& run) const;

  void append(const std::vector<Owner>& owners, model::Drawn& drawn);
  void take_in(const std::vector<Owner>& owners, model::Drawn drawn);
  void hear_replies();
  void report(const Owner& owner, bool ends, int64_t given = 0);
  void settle(int64_t request);
  spec::Sample& sample_of(const Owner& owner);

  const model::Decoder& decoder_;
  model::Head head_;
  std::shared_ptr<const Sampling> sampling_;
  bool keep_sets_;
  Decode decode_;
  int64_t cache_tokens_;
  Scheduler scheduler_;
  std::deque<Flight> flights_;
  std::map<int64_t, Entry> entries_;  // by request
  int64_t requests_ = 0;
  Deliver deliver_;
  Partner partner_;
  Attendant* attendant_ = nullptr;
  model::Memo* memo_ = nullptr;
  std::vector<const model::Decoder*> adapters_;
  int64_t unanswered_ = 0;
  bool is_starved_ = false;  // the newest launch found nothing to feed
};

}  // namespace rollmesh::generate
