#include "calls/generate_task.h"

#include "calls/wire.h"

namespace rollmesh::calls {
namespace {

generate::TurnHandler make_partner(control::Command& request) {
  return {.ask =
              [&](int64_t number, const schema::Turn& turn) {
                request.send_to_controller({.body = {{"request", number}, {"turn", turn}}});
              },
          .listen =
              [&](Seconds timeout) {
                std::vector<generate::TurnReply> replies;
                for (const control::Message& reply : request.receive_from_controller(timeout))
                  replies.push_back(reply.body);
                return replies;
              }};
}

PendingTurn make_question(const control::Future& future, const control::Response& answer) {
  const schema::Turn turn = answer.value.body.at("turn");
  const int64_t number = answer.value.body.at("request");
  return {turn, [future, number, worker = answer.worker,
                 sample = turn.sample](std::vector<schema::TokenId> tokens) {
            future.reply(worker, {generate::TurnReply{number, sample, std::move(tokens)}});
          }};
}

void sample_groups(WorkerState& host, control::Command& request) {
  const Json& arguments = request.arguments();
  const model::Model& decoder = host.decoder(request);
  if (const int64_t version = arguments.at("version"); decoder.weights().version() != version) {
    throw std::logic_error(concat("its weights are not those of update ", version));
  }
  const MaskStorage keep = arguments.at("keep");
  generate::Generator generator(decoder, arguments.at("options"), arguments.at("sampling"),
                                keep != MaskStorage::nowhere, host.decode);
  if (LocalModel& hosted = host.model(request);
      hosted.reuse_tokens > 0 && keep != MaskStorage::nowhere) {
    if (!hosted.activation_cache)
      hosted.activation_cache = std::make_shared<model::ActivationCache>(
          decoder.make_activation_cache(hosted.reuse_tokens));
    generator.write_into(*hosted.activation_cache);
  }
  for (int64_t item = 0; item < std::ssize(request.items()); ++item) {
    generator.add({.step = arguments.at("step"), .index = item, .prompt = request.items()[item]});
  }
  const auto deliver = [&](schema::Group group) {
    std::optional<control::Message> whole;
    if (keep == MaskStorage::on_workers) {
      whole = {group};
      for (schema::Sample& sample : group.samples) sample.sampling_masks.clear();
    }
    request.respond({group.samples}, group.index, std::move(whole));
  };
  generator.run(deliver, make_partner(request));
}

}  // namespace

GenerateTask::GenerateTask(const WeightReplica& sampler, generate::SamplingParams sampling,
                           MaskStorage keep)
    : sampler_(sampler), sampling_(std::move(sampling)), keep_(keep) {}

control::Future GenerateTask::start(const schema::Batch& batch) const {
  std::vector<control::WorkerGroup::Item> items;
  for (const schema::Group& group : batch.groups) {
    items.push_back(
        {group.prompt, group.count_tokens() + (sampling_.samples * sampling_.max_new_tokens)});
  }
  const Json arguments = {{"model", sampler_.name()},
                          {"version", sampler_.version()},
                          {"options", sampler_.options()},
                          {"sampling", sampling_},
                          {"step", batch.step},
                          {"keep", keep_}};
  return sampler_.group().run_split("generate", {arguments}, std::move(items));
}

void GenerateTask::fire(dataflow::Ports& ports) {
  auto& batch = ports.peek<schema::Batch>(schema::items::batch);
  if (!groups_) {
    since_sent_ = {};
    groups_ = start(batch);
  }
  const control::Response answer = groups_->next([&] { ports.check_cancelled(); });
  if (answer.slot == control::question_slot) {
    ports.emit(schema::items::turn, make_question(*groups_, answer));
    return;
  }
  ports.emit(schema::items::group,
             schema::Group{.step = batch.step,
                           .index = answer.slot,
                           .batch_size = std::ssize(batch.groups),
                           .prompt = std::move(batch.groups[answer.slot].prompt),
                           .samples = answer.value.body,
                           .generate_seconds = std::exchange(since_sent_, {}).seconds(),
                           .on_worker = answer.kept});
  if (++sent_ < std::ssize(batch.groups)) return;
  sent_ = 0;
  groups_.reset();
  ports.drop(schema::items::batch);
  if (keep_ == MaskStorage::on_workers) ports.drop(schema::items::weights);
  ports.emit(schema::items::sampled, {});
}

control::CommandHandlers generate_handlers(WorkerState& host) {
  return {{"generate", [&](control::Command& request) { sample_groups(host, request); }}};
}

}  // namespace rollmesh::calls
