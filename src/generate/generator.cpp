#include "generate/generator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace rollmesh::generate {

using Ending = Attendant::Ending;

Generator::Generator(const model::Decoder& decoder, const spec::Layout& layout, Sampling sampling,
                     bool keep_sets, Decode decode)
    : decoder_(decoder),
      head_(decoder, sampling.distribution),
      sampling_(std::make_shared<Sampling>(std::move(sampling))),
      keep_sets_(keep_sets),
      decode_(std::move(decode)),
      cache_tokens_(layout.cache_tokens),
      scheduler_(layout) {}

void Generator::add(spec::Group group) {
  group.samples.clear();
  add(requests_++, {std::move(group), sampling_});
}

void Generator::add(int64_t request, Order order) {
  order.group.samples.resize(order.sampling->samples);
  order.has_ended.resize(order.sampling->samples);
  std::vector<int64_t> drawn;
  for (const spec::Sample& sample : order.group.samples) {
    drawn.push_back(order.has_ended[drawn.size()] ? has_ended : std::ssize(sample.tokens));
  }
  scheduler_.add({request, order.group.prompt.tokens, std::move(drawn),
                  order.sampling->max_new_tokens, order.adapter, order.handover,
                  order.cache_scope});
  entries_.emplace(request, Entry{std::move(order)});
}

void Generator::cancel(int64_t request, Ending ending) {
  const auto found = entries_.find(request);
  if (found == entries_.end()) return;
  found->second.ending = ending;
  scheduler_.remove(request);
  settle(request);
}

spec::Sample& Generator::sample_of(const Owner& owner) {
  return entries_.at(owner.request).order.group.samples[owner.sample];
}

void Generator::run(Deliver deliver, Partner partner) {
  deliver_ = std::move(deliver);
  partner_ = std::move(partner);
  go_round([&] {
    if (unanswered_ > 0) hear_replies();
    return !entries_.empty() && !decoder_.team().is_cancelled();
  });
}

void Generator::serve(Attendant& attendant, std::vector<const model::Decoder*> adapters) {
  attendant_ = &attendant;
  adapters_ = std::move(adapters);
  go_round([&] {
    attendant.attend(!entries_.empty());
    return true;
  });
}

void Generator::go_round(const std::function<bool()>& goes_on) {
  constexpr const char* item = "pass";
  const model::Team& team = decoder_.team();
  const Run run(decoder_, cache_tokens_, memo_);
  const auto task = flow::make_task([&](flow::Ports& ports) {
    auto message = ports.take_or_default<comm::Message>(item);
    if (!team.is_last()) {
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
  std::vector<flow::Node> nodes;
  std::vector<spec::Edge> edges;
  const auto name = [&](int64_t stage) { return concat("sample ", stage % team.pp()); };
  for (int64_t stage = 0; stage < team.pp(); ++stage) {
    nodes.push_back({name(stage), task.get(), team.stages[stage]});
    // The last stage begins with an empty item for each pass that it may launch.
    edges.push_back({.from = name(stage),
                     .to = name(stage + 1),
                     .item = item,
                     .credits = team.pp() + 1,
                     .primed = (stage + 2) % team.pp() == 0 ? team.pp() : 0});
  }
  team.run(nodes, edges);
}

void Generator::load(Flight& flight, Work work) {
  Entry& entry = entries_.at(work.request);
  ++entry.works;
  flight.requests.push_back(work.request);
  if (!std::exchange(entry.has_begun, true) && attendant_ != nullptr)
    attendant_->begin(work.request, work.tokens.first);
  auto& [imports, packed, adapted, exports] = flight.errand;
  if (work.handover == Handover::imports) {
    imports.push_back({work.request, std::move(work.keys)});
    return;
  }
  if (work.handover == Handover::exports) exports.push_back({work.request, work.keys});

  const Order& order = entry.order;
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
  for (int64_t sample = work.draws.first; sample < work.draws.end(); ++sample) {
    flight.draws.push_back(make_draw(*order.sampling, order.group, sample, rows.end() - 1));
    if (order.adapter > 0) flight.draws.back().adapter = adapters_.at(order.adapter - 1);
    flight.owners.push_back({work.request, sample});
  }
}

model::Pass Generator::make_pass(const Errand& errand) const {
  model::Pass pass = decoder_.make_pass(errand.packed);
  for (const auto& [rows, adapter] : errand.adapted)
    pass.adapted.push_back(adapters_.at(adapter - 1)->adapt(rows));
  return pass;
}

comm::Message Generator::launch() {
  std::vector<Work> works = scheduler_.next();
  is_starved_ = works.empty();
  if (is_starved_) return {};
  Flight& flight = flights_.emplace_back();
  // An adapter's rows lie together, so that its weights are read once.
  std::multimap<int64_t, Work*> by_adapter;
  for (Work& work : works) by_adapter.emplace(entries_.at(work.request).order.adapter, &work);
  for (const auto& [adapter, work] : by_adapter) load(flight, std::move(*work));

  comm::Message message = {.tensors = {encode(flight.errand)}};
  if (decoder_.shard().has_embedding && decoder_.team().pp() > 1 &&
      !flight.errand.packed.ids.empty())
    message.tensors.push_back(decoder_.embed(make_pass(flight.errand)));
  return message;
}

model::Tensor Generator::run_errand(const Errand& errand, const comm::Message& message,
                                    const Run& run) const {
  for (const Errand::Move& move : errand.imports) attendant_->import_keys(move, run.cache);
  if (errand.packed.ids.empty()) return {};
  const model::Pass pass = make_pass(errand);
  model::Tensor stream = message.tensors.size() > 1
                             ? message.tensors[1].to(decoder_.kernels().device())
                             : decoder_.embed(pass);
  if (memo_ != nullptr) memo_->add(errand.packed);
  stream = run.forward(pass, stream);
  for (const Errand::Move& move : errand.exports) attendant_->export_keys(move, run.cache);
  // Nobody may say that the keys are ready before all have theirs.
  if (!errand.exports.empty()) std::ignore = decoder_.team().tp.gather({});
  return stream;
}

comm::Message Generator::carry(comm::Message message, const Run& run) const {
  if (message.tensors.empty()) return message;
  const model::Tensor stream = run_errand(decode(message.tensors[0]), message, run);
  if (stream.defined()) message.tensors = {message.tensors[0], stream};
  return message;
}

void Generator::land(const comm::Message& message, const Run& run) {
  if (message.tensors.empty()) return;
  const auto [errand, requests, draws, owners] = std::move(flights_.front());
  flights_.pop_front();
  take_in(owners, head_.draw(run_errand(errand, message, run), draws, keep_sets_, memo_));
  for (const Errand::Move& move : errand.imports) attendant_->have_imported(move.request);
  for (const Errand::Move& move : errand.exports) {
    Entry& entry = entries_.at(move.request);
    const bool goes_on = std::ranges::count(entry.order.has_ended, false) > 0;
    if (!entry.ending) entry.ending = goes_on ? Ending::handed_over : Ending::done;
  }
  for (const int64_t request : requests) {
    --entries_.at(request).works;
    settle(request);
  }
}

void Generator::append(const std::vector<Owner>& owners, model::Drawn& drawn) {
  const int64_t version = decoder_.weights().version();
  for (std::size_t index = 0; index < owners.size(); ++index) {
    if (!std::isfinite(drawn.log_probs[index])) {
      if (attendant_ == nullptr) {
        throw InputError(concat("the model's logits are not finite after ", version, " updates. ",
                                version > 0 ? "Lower optimizer.lr." : "Check its weights."));
      }
      cancel(owners[index].request, Ending::not_finite);
      drawn.ids[index] = 0;
    }
    spec::Sample& sample = sample_of(owners[index]);
    sample.tokens.push_back(static_cast<spec::Token>(drawn.ids[index]));
    sample.mask.push_back(true);
    sample.log_probs.push_back(drawn.log_probs[index]);
    sample.versions.push_back(version);
    if (!drawn.kept.empty()) sample.kept.push_back(std::move(drawn.kept[index]));
  }
}

void Generator::take_in(const std::vector<Owner>& owners, model::Drawn drawn) {
  append(owners, drawn);
  std::vector<std::pair<const spec::Sample*, const Sampling*>> samples;
  for (const Owner& owner : owners)
    samples.emplace_back(&sample_of(owner), entries_.at(owner.request).order.sampling.get());
  const std::vector<bool> stops = find_stops(samples, decode_);

  for (std::size_t index = 0; index < owners.size(); ++index) {
    const Owner& owner = owners[index];
    const Entry& entry = entries_.at(owner.request);
    if (entry.ending) continue;
    const int64_t limit = entry.order.sampling->max_new_tokens;
    spec::Sample& sample = sample_of(owner);
    sample.finish = stops[index] ? spec::Finish::stop : spec::Finish::length;
    if (stops[index] && entry.order.sampling->has_turns) {
      const spec::Group& group = entry.order.group;
      partner_.ask(owner.request,
                   {group.step, group.prompt.row, owner.sample, newest_turn(sample, limit)});
      ++unanswered_;
      continue;
    }
    const bool ends = stops[index] || std::ssize(sample.tokens) == limit;
    if (attendant_ != nullptr)
      attendant_->hear(owner.request, owner.sample, sample, ends, drawn.alternatives[index]);
    report(owner, ends);
  }
}

void Generator::hear_replies() {
  const Seconds patience(is_starved_ && flights_.empty() ? 0.05 : 0);
  const std::vector<Reply> replies = decoder_.team().tp.gather(partner_.listen(patience)).front();
  for (const auto& [request, index, tokens] : replies) {
    --unanswered_;
    spec::Sample& sample = sample_of({request, index});
    const int64_t size = std::ssize(sample.tokens) + std::ssize(tokens);
    if (tokens.empty() || size >= sampling_->max_new_tokens) {
      if (!tokens.empty()) sample.finish = spec::Finish::length;
      report({request, index}, true);
      settle(request);
      continue;
    }
    sample.tokens.insert(sample.tokens.end(), tokens.begin(), tokens.end());
    sample.mask.resize(size);
    sample.log_probs.resize(size);
    sample.versions.resize(size, decoder_.weights().version());
    if (!sample.kept.empty()) sample.kept.resize(size);
    report({request, index}, false, std::ssize(tokens));
  }
}

void Generator::report(const Owner& owner, bool ends, int64_t given) {
  Entry& entry = entries_.at(owner.request);
  entry.order.has_ended[owner.sample] = ends;
  if (entry.order.handover == Handover::exports) return;  // it has left the scheduler
  if (scheduler_.report(owner.request, owner.sample, ends, given)) entry.ending = Ending::done;
}

void Generator::settle(int64_t request) {
  const std::optional<Ending> ending = entries_.at(request).ending;
  if (!ending || entries_.at(request).works > 0) return;
  Entry entry = std::move(entries_.extract(request).mapped());
  if (attendant_ != nullptr) {
    attendant_->end(request, *ending);
  } else {
    deliver_(std::move(entry.order.group));
  }
}

}  // namespace rollmesh::generate
