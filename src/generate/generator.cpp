#include "generate/generator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace rollmesh::generate {

using Outcome = ServingHooks::Outcome;

Generator::Generator(const model::Model& decoder, const schema::CallOptions& layout,
                     SamplingParams sampling, bool keep_sets, Detokenizer decode)
    : decoder_(decoder),
      sampler_(decoder, sampling.distribution),
      sampling_(std::make_shared<SamplingParams>(std::move(sampling))),
      keep_sets_(keep_sets),
      decode_(std::move(decode)),
      cache_tokens_(layout.cache_tokens),
      scheduler_(layout, decoder.parallel().pp()) {}

void Generator::add(schema::Group group) {
  group.samples.clear();
  add(requests_++, {std::move(group), sampling_});
}

void Generator::add(int64_t request, GenerationRequest order) {
  order.group.samples.resize(order.sampling->samples);
  order.has_ended.resize(order.sampling->samples);
  std::vector<int64_t> drawn;
  for (const schema::Sample& sample : order.group.samples) {
    drawn.push_back(order.has_ended[drawn.size()] ? has_ended : std::ssize(sample.tokens));
  }
  scheduler_.add({request, order.group.prompt.tokens, std::move(drawn),
                  order.sampling->max_new_tokens, order.adapter, order.kv_role, order.cache_scope});
  entries_.emplace(request, RequestState{std::move(order)});
}

void Generator::cancel(int64_t request, Outcome ending) {
  const auto found = entries_.find(request);
  if (found == entries_.end()) return;
  found->second.ending = ending;
  scheduler_.remove(request);
  settle(request);
}

schema::Sample& Generator::sample_of(const SampleId& owner) {
  return entries_.at(owner.request).order.group.samples[owner.sample];
}

void Generator::run(Deliver deliver, TurnHandler partner) {
  deliver_ = std::move(deliver);
  partner_ = std::move(partner);
  go_round([&] {
    if (unanswered_ > 0) hear_replies();
    return !entries_.empty() && !decoder_.parallel().is_cancelled();
  });
}

void Generator::serve(ServingHooks& attendant, std::vector<const model::Adapter*> adapters) {
  attendant_ = &attendant;
  adapters_ = std::move(adapters);
  go_round([&] {
    attendant.poll_requests(!entries_.empty());
    return true;
  });
}

void Generator::go_round(const std::function<bool()>& goes_on) {
  constexpr const char* item = "pass";
  const model::ParallelContext& team = decoder_.parallel();
  const CacheScope run(decoder_, cache_tokens_, memo_);
  const auto task = dataflow::make_task([&](dataflow::Ports& ports) {
    auto message = ports.take_or_default<comm::Message>(item);
    if (!team.is_last_stage()) {
      ports.emit(item, carry(std::move(message), run));
      return;
    }
    land(message, run);
    if (goes_on()) {
      ports.emit(item, launch());
    } else {
      ports.finish();
    }
  });
  std::vector<dataflow::Node> nodes;
  std::vector<schema::Edge> edges;
  const auto name = [&](int64_t stage) { return concat("sample ", stage % team.pp()); };
  for (int64_t stage = 0; stage < team.pp(); ++stage) {
    nodes.push_back({name(stage), task.get(), team.stages[stage]});
    // The last stage begins with an empty item for each pass that it may launch.
    edges.push_back({.from = name(stage),
                     .to = name(stage + 1),
                     .item = item,
                     .credits = team.pp() + 1,
                     .initial_items = (stage + 2) % team.pp() == 0 ? team.pp() : 0});
  }
  team.run(nodes, edges);
}

void Generator::load(InFlightPass& flight, ScheduledTokens work) {
  RequestState& entry = entries_.at(work.request);
  ++entry.works;
  flight.requests.push_back(work.request);
  if (!std::exchange(entry.has_begun, true) && attendant_ != nullptr)
    attendant_->on_start(work.request, work.tokens.first);
  auto& [imports, packed, adapted, exports] = flight.errand;
  if (work.kv_role == KvTransferRole::consumer) {
    imports.push_back({work.request, std::move(work.keys)});
    return;
  }
  if (work.kv_role == KvTransferRole::producer) exports.push_back({work.request, work.keys});

  const GenerationRequest& order = entry.order;
  const Range rows = {std::ssize(packed.ids), work.tokens.size};
  if (!adapted.empty() && adapted.back().adapter == order.adapter) {
    adapted.back().rows.size += rows.size;
  } else if (order.adapter > 0) {
    adapted.push_back({rows, order.adapter});
  }
  const auto& tokens = work.sample == the_prompt ? order.group.prompt.tokens
                                                 : order.group.samples[work.sample].tokens;
  packed.segments.push_back({rows, std::move(work.keys)});
  packed.ids.insert(packed.ids.end(), tokens.begin() + work.tokens.first,
                    tokens.begin() + work.tokens.end());
  for (int64_t sample = work.sampled.first; sample < work.sampled.end(); ++sample) {
    flight.draws.push_back(
        make_sample_request(*order.sampling, order.group, sample, rows.end() - 1));
    if (order.adapter > 0) flight.draws.back().adapter = adapters_.at(order.adapter - 1);
    flight.owners.push_back({work.request, sample});
  }
}

model::ForwardContext Generator::make_pass(const SchedulerOutput& errand) const {
  model::ForwardContext pass = decoder_.make_context(errand.packed);
  for (const auto& [rows, adapter] : errand.adapted)
    pass.adapted.push_back({rows, adapters_.at(adapter - 1)});
  return pass;
}

comm::Message Generator::launch() {
  std::vector<ScheduledTokens> works = scheduler_.schedule();
  is_starved_ = works.empty();
  if (is_starved_) return {};
  InFlightPass& flight = flights_.emplace_back();
  // An adapter's rows lie together, so that its weights are read once.
  std::multimap<int64_t, ScheduledTokens*> by_adapter;
  for (ScheduledTokens& work : works)
    by_adapter.emplace(entries_.at(work.request).order.adapter, &work);
  for (const auto& [adapter, work] : by_adapter) load(flight, std::move(*work));

  comm::Message message = {.tensors = {encode(flight.errand)}};
  if (decoder_.shard().has_embedding && decoder_.parallel().pp() > 1 &&
      !flight.errand.packed.ids.empty())
    message.tensors.push_back(decoder_.embed(make_pass(flight.errand)));
  return message;
}

model::Tensor Generator::run_errand(const SchedulerOutput& errand, const comm::Message& message,
                                    const CacheScope& run) const {
  for (const SchedulerOutput::KvTransfer& move : errand.imports)
    attendant_->import_kv(move, run.cache);
  if (errand.packed.ids.empty()) return {};
  const model::ForwardContext pass = make_pass(errand);
  model::Tensor stream = message.tensors.size() > 1
                             ? message.tensors[1].to(decoder_.kernels().device())
                             : decoder_.embed(pass);
  if (memo_ != nullptr) memo_->add(errand.packed);
  stream = run.forward(pass, stream);
  for (const SchedulerOutput::KvTransfer& move : errand.exports)
    attendant_->export_kv(move, run.cache);
  // Nobody may say that the keys are ready before all have theirs.
  if (!errand.exports.empty()) std::ignore = decoder_.parallel().tp.all_gather_json({});
  return stream;
}

comm::Message Generator::carry(comm::Message message, const CacheScope& run) const {
  if (message.tensors.empty()) return message;
  const model::Tensor stream = run_errand(decode(message.tensors[0]), message, run);
  if (stream.defined()) message.tensors = {message.tensors[0], stream};
  return message;
}

void Generator::land(const comm::Message& message, const CacheScope& run) {
  if (message.tensors.empty()) return;
  const auto [errand, requests, draws, owners] = std::move(flights_.front());
  flights_.pop_front();
  take_in(owners, sampler_.sample(run_errand(errand, message, run), draws, keep_sets_, memo_));
  for (const SchedulerOutput::KvTransfer& move : errand.imports)
    attendant_->on_kv_imported(move.request);
  for (const SchedulerOutput::KvTransfer& move : errand.exports) {
    RequestState& entry = entries_.at(move.request);
    const bool goes_on = std::ranges::count(entry.order.has_ended, false) > 0;
    if (!entry.ending) entry.ending = goes_on ? Outcome::handed_over : Outcome::done;
  }
  for (const int64_t request : requests) {
    --entries_.at(request).works;
    settle(request);
  }
}

void Generator::append(const std::vector<SampleId>& owners, model::SamplerOutput& drawn) {
  const int64_t version = decoder_.weights().version();
  for (std::size_t index = 0; index < owners.size(); ++index) {
    if (!std::isfinite(drawn.log_probs[index])) {
      if (attendant_ == nullptr) {
        throw InputError(concat("the model's logits are not finite after ", version, " updates. ",
                                version > 0 ? "Lower optimizer.lr." : "Check its weights."));
      }
      cancel(owners[index].request, Outcome::not_finite);
      drawn.ids[index] = 0;
    }
    schema::Sample& sample = sample_of(owners[index]);
    sample.tokens.push_back(static_cast<schema::TokenId>(drawn.ids[index]));
    sample.mask.push_back(true);
    sample.log_probs.push_back(drawn.log_probs[index]);
    sample.versions.push_back(version);
    if (!drawn.sampling_masks.empty())
      sample.sampling_masks.push_back(std::move(drawn.sampling_masks[index]));
  }
}

void Generator::take_in(const std::vector<SampleId>& owners, model::SamplerOutput drawn) {
  append(owners, drawn);
  std::vector<std::pair<const schema::Sample*, const SamplingParams*>> samples;
  for (const SampleId& owner : owners)
    samples.emplace_back(&sample_of(owner), entries_.at(owner.request).order.sampling.get());
  const std::vector<bool> stops = find_stops(samples, decode_);

  for (std::size_t index = 0; index < owners.size(); ++index) {
    const SampleId& owner = owners[index];
    const RequestState& entry = entries_.at(owner.request);
    if (entry.ending) continue;
    const int64_t limit = entry.order.sampling->max_new_tokens;
    schema::Sample& sample = sample_of(owner);
    sample.finish = stops[index] ? schema::FinishReason::stop : schema::FinishReason::length;
    if (stops[index] && entry.order.sampling->has_turns) {
      const schema::Group& group = entry.order.group;
      partner_.ask(owner.request,
                   {group.step, group.prompt.row, owner.sample, newest_turn(sample, limit)});
      ++unanswered_;
      continue;
    }
    const bool ends = stops[index] || std::ssize(sample.tokens) == limit;
    if (attendant_ != nullptr)
      attendant_->on_token(owner.request, owner.sample, sample, ends, drawn.alternatives[index]);
    report(owner, ends);
  }
}

void Generator::hear_replies() {
  const Seconds patience(is_starved_ && flights_.empty() ? 0.05 : 0);
  const std::vector<TurnReply> replies =
      decoder_.parallel().tp.all_gather_json(partner_.listen(patience)).front();
  for (const auto& [request, index, tokens] : replies) {
    --unanswered_;
    schema::Sample& sample = sample_of({request, index});
    const int64_t size = std::ssize(sample.tokens) + std::ssize(tokens);
    if (tokens.empty() || size >= sampling_->max_new_tokens) {
      if (!tokens.empty()) sample.finish = schema::FinishReason::length;
      report({request, index}, true);
      settle(request);
      continue;
    }
    sample.tokens.insert(sample.tokens.end(), tokens.begin(), tokens.end());
    sample.mask.resize(size);
    sample.log_probs.resize(size);
    sample.versions.resize(size, decoder_.weights().version());
    if (!sample.sampling_masks.empty()) sample.sampling_masks.resize(size);
    report({request, index}, false, std::ssize(tokens));
  }
}

void Generator::report(const SampleId& owner, bool ends, int64_t given) {
  RequestState& entry = entries_.at(owner.request);
  entry.order.has_ended[owner.sample] = ends;
  if (entry.order.kv_role == KvTransferRole::producer) return;  // it has left the scheduler
  if (scheduler_.update_from_output(owner.request, owner.sample, ends, given))
    entry.ending = Outcome::done;
}

void Generator::settle(int64_t request) {
  const std::optional<Outcome> ending = entries_.at(request).ending;
  if (!ending || entries_.at(request).works > 0) return;
  RequestState entry = std::move(entries_.extract(request).mapped());
  if (attendant_ != nullptr) {
    attendant_->on_finish(request, *ending);
  } else {
    deliver_(std::move(entry.order.group));
  }
}

}  // namespace rollmesh::generate
