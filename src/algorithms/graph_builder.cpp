#include "algorithms/graph_builder.h"

#include <cmath>

#include "algorithms/step_tasks.h"

namespace rollmesh::algorithms {

namespace items = schema::items;

GraphBuilder::GraphBuilder(const RunCallbacks& front, int64_t groups)
    : front_(front), groups_(groups) {
  add("rows", "", dataflow::make_task([&front](dataflow::Ports& ports) {
        if (std::optional<schema::Batch> batch = front.next_batch()) {
          ports.emit(items::batch, std::move(*batch));
        } else {
          ports.finish();
        }
      }));
}

void GraphBuilder::add(const std::string& name, const std::string& model,
                       std::unique_ptr<dataflow::Task> task) {
  graph_.calls.push_back({name, model});
  tasks_[name] = std::move(task);
}

void GraphBuilder::append(const std::string& name, const std::string& model,
                          std::unique_ptr<dataflow::Task> task) {
  add(name, model, std::move(task));
  connect(last_ == "rows" ? schema::Edge{last_, name, items::batch}
                          : schema::Edge{last_, name, items::group, groups_});
  last_ = name;
}

void GraphBuilder::append_generate(const calls::WeightReplica& sampler,
                                   const generate::SamplingParams& sampling,
                                   calls::MaskStorage keep) {
  append("generate", sampler.model().name(),
         std::make_unique<calls::GenerateTask>(sampler, sampling, keep));
  if (sampling.has_turns) add_turns(groups_ * sampling.samples);
}

// The edge between the two has an empty item for each sample that waits.
void GraphBuilder::add_turns(int64_t samples) {
  const auto waiting =
      std::make_shared<std::map<std::pair<int64_t, int64_t>, calls::PendingTurn>>();
  add("act", "", dataflow::make_task([this, waiting](dataflow::Ports& ports) {
        auto question = ports.take<calls::PendingTurn>(items::turn);
        front_.request_reply(question.turn);
        const std::pair key = {question.turn.row, question.turn.sample};
        waiting->emplace(key, std::move(question));
        ports.emit(items::turn, {});
      }));
  add("answer", "", dataflow::make_task([this, waiting](dataflow::Ports& ports) {
        std::optional<schema::Turn> reply = front_.receive_reply();
        if (!reply) return;
        waiting->at({reply->row, reply->sample}).reply(std::move(reply->tokens));
        waiting->erase({reply->row, reply->sample});
        ports.drop(items::turn);
      }));
  connect({"generate", "act", items::turn, samples});
  connect({"act", "answer", items::turn, samples});
}

void GraphBuilder::append_reward() { append("reward", "", edit_groups(front_.request_rewards)); }

void GraphBuilder::append_collect() {
  append("collect", "", dataflow::make_task([this](dataflow::Ports& ports) {
           const std::optional<Rewards> rewards = front_.receive_rewards();
           if (!rewards) return;
           auto group = ports.take<schema::Group>(items::group);
           for (std::size_t index = 0; index < group.samples.size(); ++index) {
             const std::optional<double>& reward = rewards->at(index);
             group.samples[index].reward = reward && std::isfinite(*reward) ? reward : std::nullopt;
           }
           ports.emit(items::group, std::move(group));
         }));
}

void GraphBuilder::append_record(std::function<void(schema::StepRecord, dataflow::Ports&)> handle) {
  add("record", "",
      dataflow::make_task(
          [handle = std::move(handle), watch = Stopwatch()](dataflow::Ports& ports) mutable {
            auto record = ports.take<schema::StepRecord>(items::record);
            record.metrics["step_seconds"] = watch.seconds();
            handle(std::move(record), ports);
            watch = {};
          }));
  connect({.from = last_, .to = "record", .item = items::record, .outlives_failure = true});
}

}  // namespace rollmesh::algorithms
