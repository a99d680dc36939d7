#include "calls/generate.h"

#include "calls/wire.h"

namespace rollmesh::calls {
namespace {

generate::Partner make_partner(control::Request& request) {
  return {.ask =
              [&](int64_t number, const spec::Turn& turn) {
                request.ask({.body = {{"request", number}, {"turn", turn}}});
              },
          .listen =
              [&](Seconds timeout) {
                std::vector<generate::Reply> replies;
                for (const control::Message& reply : request.listen(timeout))
                  replies.push_back(reply.body);
                return replies;
              }};
}

Question make_question(const control::Future& future, const control::Answer& answer) {
  const spec::Turn turn = answer.value.body.at("turn");
  const int64_t number = answer.value.body.at("request");
  return {turn, [future, number, worker = answer.worker,
                 sample = turn.sample](std::vector<spec::Token> tokens) {
            future.reply(worker, {generate::Reply{number, sample, std::move(tokens)}});
          }};
}

void sample_groups(Host& host, control::Request& request) {
  const Json& arguments = request.arguments();
  const model::Decoder& decoder = host.decoder(request);
  if (const int64_t version = arguments.at("version"); decoder.weights().version() != version) {
    throw std::logic_error(concat("its weights are not those of update ", version));
  }
  const Keep keep = arguments.at("keep");
  generate::Generator generator(decoder, arguments.at("layout"), arguments.at("sampling"),
                                keep != Keep::nowhere, host.decode);
  if (Hosted& hosted = host.model(request); hosted.reuse_tokens > 0 && keep != Keep::nowhere) {
    if (!hosted.memo)
      hosted.memo = std::make_shared<model::Memo>(decoder.make_memo(hosted.reuse_tokens));
    generator.write_into(*hosted.memo);
  }
  for (int64_t item = 0; item < std::ssize(request.items()); ++item) {
    generator.add({.step = arguments.at("step"), .index = item, .prompt = request.items()[item]});
  }
  const auto deliver = [&](spec::Group group) {
    std::optional<control::Message> whole;
    if (keep == Keep::on_workers) {
      whole = {group};
      for (spec::Sample& sample : group.samples) sample.kept.clear();
    }
    request.answer({group.samples}, group.index, std::move(whole));
  };
  generator.run(deliver, make_partner(request));
}

}  // namespace

Generate::Generate(const Mirror& sampler, generate::Sampling sampling, Keep keep)
    : sampler_(sampler), sampling_(std::move(sampling)), keep_(keep) {}

control::Future Generate::start(const spec::Batch& batch) const {
  std::vector<control::WorkerGroup::Item> items;
  for (const spec::Group& group : batch.groups) {
    items.push_back(
        {group.prompt, group.count_tokens() + (sampling_.samples * sampling_.max_new_tokens)});
  }
  const Json arguments = {{"model", sampler_.name()},    {"version", sampler_.version()},
                          {"layout", sampler_.layout()}, {"sampling", sampling_},
                          {"step", batch.step},          {"keep", keep_}};
  return sampler_.group().split("generate", {arguments}, std::move(items));
}

void Generate::fire(flow::Ports& ports) {
  auto& batch = ports.peek<spec::Batch>(spec::items::batch);
  if (!groups_) {
    since_sent_ = {};
    groups_ = start(batch);
  }
  const control::Answer answer = groups_->next([&] { ports.check_cancelled(); });
  if (answer.slot == control::question_slot) {
    ports.emit(spec::items::turn, make_question(*groups_, answer));
    return;
  }
  ports.emit(spec::items::group,
             spec::Group{.step = batch.step,
                         .index = answer.slot,
                         .batch_size = std::ssize(batch.groups),
                         .prompt = std::move(batch.groups[answer.slot].prompt),
                         .samples = answer.value.body,
                         .generate_seconds = std::exchange(since_sent_, {}).seconds(),
                         .whole = answer.kept});
  if (++sent_ < std::ssize(batch.groups)) return;
  sent_ = 0;
  groups_.reset();
  ports.drop(spec::items::batch);
  if (keep_ == Keep::on_workers) ports.drop(spec::items::weights);
  ports.emit(spec::items::sampled, {});
}

control::Calls generate_calls(Host& host) {
  return {{"generate", [&](control::Request& request) { sample_groups(host, request); }}};
}

}  // namespace rollmesh::calls
