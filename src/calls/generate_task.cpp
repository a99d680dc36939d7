#include "calls/generate_task.h"

#include "calls/wire.h"

namespace rollmesh::calls {
namespace {

// Forwards the generator's turns to the controller, and brings the replies back.
generate::TurnHandler make_turn_handler(control::Command& command) {
  return {.send_turn =
              [&](int64_t request_id, const schema::Turn& turn) {
                command.send_to_controller({.body = {{"request", request_id}, {"turn", turn}}});
              },
          .receive_replies =
              [&](Seconds timeout) {
                std::vector<generate::TurnReply> replies;
                for (const control::Message& reply : command.receive_from_controller(timeout))
                  replies.push_back(reply.body);
                return replies;
              }};
}

PendingTurn make_pending_turn(const control::Future& future, const control::Response& response) {
  const schema::Turn turn = response.value.body.at("turn");
  const int64_t request_id = response.value.body.at("request");
  return {turn, [future, request_id, worker = response.worker,
                 sample = turn.sample](std::vector<schema::TokenId> tokens) {
            future.send_to_worker(worker,
                                  {generate::TurnReply{request_id, sample, std::move(tokens)}});
          }};
}

bool stays_on_workers(MaskStorage storage) {
  return storage == MaskStorage::on_workers || storage == MaskStorage::on_devices;
}

// Gives the generator the store for the step's sampling masks. Dynamic sampling may generate
// several batches for one step, so the store is replaced only once the weights have changed.
void open_mask_store(WorkerState& state, const control::Command& command,
                     generate::Generator& generator) {
  const model::Model& shard = state.shard(command);
  const generate::SamplingParams sampling = command.arguments().at("sampling");
  if (state.kernels->is_on_host() || !shard.shard().has_head || !sampling.needs_masks()) return;
  const int64_t tokens = std::ssize(command.items()) * sampling.samples * sampling.max_new_tokens;
  if (const int64_t version = shard.weights().version(); state.mask_store.version() != version) {
    state.mask_store = {};  // frees the old store before the new one is allocated
    state.mask_store = {*state.kernels, schema::mask_store_bytes(tokens, shard.spec().vocabulary()),
                        version};
  }
  generator.set_mask_store(state.mask_store);
}

void sample_groups(WorkerState& state, control::Command& command) {
  const Json& arguments = command.arguments();
  const MaskStorage mask_storage = arguments.at("keep");
  const bool trains = mask_storage != MaskStorage::discard;
  generate::Generator generator(state.shard(command), arguments.at("options"),
                                arguments.at("sampling"), trains, state.tokenizer);
  prepare_generator(state, command, trains, generator);
  if (mask_storage == MaskStorage::on_devices) open_mask_store(state, command, generator);
  for (int64_t item = 0; item < std::ssize(command.items()); ++item) {
    generator.add({.step = arguments.at("step"), .index = item, .prompt = command.items()[item]});
  }
  const auto deliver = [&](schema::Group group) {
    std::optional<control::Message> with_masks;
    if (stays_on_workers(mask_storage)) {
      with_masks = {group};
      for (schema::Sample& sample : group.samples) sample.sampling_masks.clear();
    }
    command.respond({group.samples}, group.index, std::move(with_masks));
  };
  generator.run(deliver, make_turn_handler(command));
}

}  // namespace

void prepare_generator(WorkerState& state, const control::Command& command, bool trains,
                       generate::Generator& generator) {
  const model::Model& shard = state.shard(command);
  if (const int64_t version = command.arguments().at("version");
      shard.weights().version() != version)
    throw std::logic_error(concat("its weights are not those of update ", version));
  LocalModel& local = state.local_model(command);
  if (local.reuse_tokens == 0 || !trains) return;
  if (!local.activation_cache)
    local.activation_cache =
        std::make_shared<model::ActivationCache>(shard.make_activation_cache(local.reuse_tokens));
  generator.set_activation_cache(*local.activation_cache);
}

GenerateTask::GenerateTask(const WeightReplica& sampler, generate::SamplingParams sampling,
                           MaskStorage mask_storage)
    : sampler_(sampler), sampling_(std::move(sampling)), mask_storage_(mask_storage) {}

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
                          {"keep", mask_storage_}};
  return sampler_.group().run_split("generate", {arguments}, std::move(items));
}

void GenerateTask::fire(dataflow::Ports& ports) {
  auto& batch = ports.peek<schema::Batch>(schema::items::batch);
  if (!groups_) {
    since_emitted_ = {};
    if (batch.encode_images) batch.encode_images(batch.groups, [&] { ports.check_cancelled(); });
    groups_ = start(batch);
  }
  const control::Response response = groups_->next([&] { ports.check_cancelled(); });
  if (response.slot == control::worker_message_slot) {
    ports.emit(schema::items::turn, make_pending_turn(*groups_, response));
    return;
  }
  ports.emit(schema::items::group,
             schema::Group{.step = batch.step,
                           .index = response.slot,
                           .batch_size = std::ssize(batch.groups),
                           .prompt = std::move(batch.groups[response.slot].prompt),
                           .samples = response.value.body,
                           .generate_seconds = std::exchange(since_emitted_, {}).seconds(),
                           .on_worker = response.result});
  if (++emitted_ < std::ssize(batch.groups)) return;
  emitted_ = 0;
  groups_.reset();
  ports.drop(schema::items::batch);
  if (stays_on_workers(mask_storage_)) ports.drop(schema::items::weights);
  ports.emit(schema::items::sampled, {});
}

control::CommandHandlers generate_handlers(WorkerState& state) {
  return {{"generate", [&](control::Command& command) { sample_groups(state, command); }}};
}

}  // namespace rollmesh::calls
