#include "algorithms/chain.h"

#include <cmath>

#include "algorithms/gates.h"

namespace rollmesh::algorithms {

namespace items = spec::items;

Chain::Chain(const Front& front, int64_t groups) : front_(front), groups_(groups) {
  add("rows", "", flow::make_task([&front](flow::Ports& ports) {
        if (std::optional<spec::Batch> batch = front.next_batch()) {
          ports.emit(items::batch, std::move(*batch));
        } else {
          ports.finish();
        }
      }));
}

void Chain::add(const std::string& name, const std::string& model,
                std::unique_ptr<flow::Task> task) {
  graph_.calls.push_back({name, model});
  tasks_[name] = std::move(task);
}

void Chain::append(const std::string& name, const std::string& model,
                   std::unique_ptr<flow::Task> task) {
  add(name, model, std::move(task));
  connect(last_ == "rows" ? spec::Edge{last_, name, items::batch}
                          : spec::Edge{last_, name, items::group, groups_});
  last_ = name;
}

void Chain::append_generate(const calls::Mirror& sampler, const generate::Sampling& sampling,
                            calls::Keep keep) {
  append("generate", sampler.model().name(),
         std::make_unique<calls::Generate>(sampler, sampling, keep));
  if (sampling.has_turns) add_turns(groups_ * sampling.samples);
}

// The edge between the two has an empty item for each sample that waits.
void Chain::add_turns(int64_t samples) {
  const auto waiting = std::make_shared<std::map<std::pair<int64_t, int64_t>, calls::Question>>();
  add("act", "", flow::make_task([this, waiting](flow::Ports& ports) {
        auto question = ports.take<calls::Question>(items::turn);
        front_.request_reply(question.turn);
        const std::pair key = {question.turn.row, question.turn.sample};
        waiting->emplace(key, std::move(question));
        ports.emit(items::turn, {});
      }));
  add("answer", "", flow::make_task([this, waiting](flow::Ports& ports) {
        std::optional<spec::Turn> reply = front_.receive_reply();
        if (!reply) return;
        waiting->at({reply->row, reply->sample}).reply(std::move(reply->tokens));
        waiting->erase({reply->row, reply->sample});
        ports.drop(items::turn);
      }));
  connect({"generate", "act", items::turn, samples});
  connect({"act", "answer", items::turn, samples});
}

void Chain::append_reward() { append("reward", "", edit_groups(front_.request_rewards)); }

void Chain::append_collect() {
  append("collect", "", flow::make_task([this](flow::Ports& ports) {
           const std::optional<Rewards> rewards = front_.receive_rewards();
           if (!rewards) return;
           auto group = ports.take<spec::Group>(items::group);
           for (std::size_t index = 0; index < group.samples.size(); ++index) {
             const std::optional<double>& reward = rewards->at(index);
             group.samples[index].reward = reward && std::isfinite(*reward) ? reward : std::nullopt;
           }
           ports.emit(items::group, std::move(group));
         }));
}

void Chain::append_record(std::function<void(spec::Record, flow::Ports&)> handle) {
  add("record", "",
      flow::make_task(
          [handle = std::move(handle), watch = Stopwatch()](flow::Ports& ports) mutable {
            auto record = ports.take<spec::Record>(items::record);
            record.metrics["step_seconds"] = watch.seconds();
            handle(std::move(record), ports);
            watch = {};
          }));
  connect({.from = last_, .to = "record", .item = items::record, .outlives_failure = true});
}

}  // namespace rollmesh::algorithms
