#include "calls/generate.h"

#include "calls/wire.h"

namespace rollmesh::calls {
namespace {

// What rewards and logs read of the samples.
Json summarise(const spec::Group& group) {
  std::vector<spec::Sample> samples;
  for (const spec::Sample& sample : group.samples) {
    samples.push_back(
        {.tokens = sample.tokens, .log_probs = sample.log_probs, .finish = sample.finish});
  }
  return samples;
}

void sample_groups(Host& host, control::Request& request) {
  const Json& arguments = request.arguments();
  const model::Decoder& decoder = host.decoder(request);
  if (decoder.weights().version() != arguments.at("version")) {
    throw std::logic_error(concat("its weights are not those of update ", arguments.at("version")));
  }
  const bool for_training = arguments.at("for_training");
  generate::Generator generator(decoder, arguments.at("layout"), arguments.at("sampling"),
                                for_training, host.decode);
  for (int64_t item = 0; item < std::ssize(request.items()); ++item) {
    generator.add({.step = arguments.at("step"), .index = item, .prompt = request.items()[item]});
  }
  generator.run([&](const spec::Group& group) {
    request.answer({summarise(group)}, group.index,
                   for_training ? std::optional(control::Message{group}) : std::nullopt);
  });
}

}  // namespace

Generate::Generate(const Sampler& sampler, generate::Sampling sampling, bool for_training)
    : sampler_(sampler), sampling_(std::move(sampling)), for_training_(for_training) {}

control::Future Generate::start(const spec::Batch& batch) const {
  std::vector<control::WorkerGroup::Item> items;
  for (const spec::Prompt& prompt : batch.prompts) {
    items.push_back(
        {prompt, std::ssize(prompt.tokens) + (sampling_.samples * sampling_.max_new_tokens)});
  }
  const Json arguments = {{"model", sampler_.name()},
                          {"version", sampler_.model().version()},
                          {"layout", sampler_.group().placement().layout},
                          {"sampling", sampling_},
                          {"step", batch.step},
                          {"for_training", for_training_}};
  return sampler_.group().split("generate", {arguments}, std::move(items));
}

void Generate::fire(flow::Ports& ports) {
  auto& batch = ports.peek<spec::Batch>(spec::items::batch);
  if (!groups_) {
    since_sent_ = {};
    groups_ = start(batch);
  }
  const control::Answer answer = groups_->next([&] { ports.check_cancelled(); });
  ports.emit(spec::items::group,
             spec::Group{.step = batch.step,
                         .index = answer.slot,
                         .batch_size = std::ssize(batch.prompts),
                         .prompt = std::move(batch.prompts[answer.slot]),
                         .samples = answer.value.body,
                         .generate_seconds = std::exchange(since_sent_, {}).seconds(),
                         .whole = answer.kept});
  if (++sent_ < std::ssize(batch.prompts)) return;
  sent_ = 0;
  groups_.reset();
  ports.drop(spec::items::batch);
  if (for_training_) ports.drop(spec::items::weights);
}

control::Calls generate_calls(Host& host) {
  return {{"generate", [&](control::Request& request) { sample_groups(host, request); }}};
}

}  // namespace rollmesh::calls
