#include "generate/generator.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "generate/stop_conditions.h"

namespace rollmesh::generate {
namespace {

using Outcome = ServingHooks::Outcome;

constexpr float least_log_prob = -9999;  // stands for -infinity in JSON, as in OpenAI's API

comm::Message make_batch_message(model::Tensor encoded, model::Tensor input) {
  comm::Message message = {.tensors = {std::move(encoded)}};
  if (input.defined()) message.tensors.push_back(std::move(input));
  return message;
}

model::Tensor input_of(const comm::Message& message) {
  return message.tensors.size() > 1 ? message.tensors[1] : model::Tensor();
}

// The most values that a token's routed experts return in one layer.
int64_t count_routed_values(const schema::ModelSpec& spec) {
  int64_t most = 0;
  for (const schema::BlockSpec* block : schema::list_blocks(spec, {{0, spec.layer_count()}})) {
    if (const auto* experts = std::get_if<schema::ExpertsSpec>(&block->kind))
      most = std::max(most, experts->top_k * experts->hidden);
  }
  return most;
}

// Runs a batch on a stage other than the last, and returns the message for the next stage.
comm::Message forward_batch(const comm::Message& message, ModelRunner& runner) {
  if (message.tensors.empty()) return {};
  const model::Tensor& encoded = message.tensors.front();
  return make_batch_message(encoded, runner.execute(decode(encoded), input_of(message)));
}

}  // namespace

void throw_not_finite(const model::Model& model) {
  const int64_t version = model.weights().version();
  throw InputError(concat("the model's logits are not finite after ", version, " updates. ",
                          version > 0 ? "Lower optimizer.lr." : "Check its weights."));
}

Generator::Generator(const model::Model& model, const schema::CallOptions& options,
                     SamplingParams sampling, bool keep_masks, const Tokenizer& tokenizer)
    : model_(model),
      sampler_(model, sampling.distribution),
      sampling_(std::make_shared<SamplingParams>(std::move(sampling))),
      keep_masks_(keep_masks),
      detokenize_(tokenizer.detokenize),
      matchers_(tokenizer, model.spec().vocabulary()),
      options_(options),
      scheduler_(options, model.parallel().pp()),
      looks_ahead_(model.kernels().is_asynchronous()) {
  if (schema::has_sequence_state(model.spec()) && options.state_slots < schema::min_state_slots)
    throw std::invalid_argument("a recurrent model needs at least two state slots to generate");
}

void Generator::add(schema::Group group) {
  group.samples.clear();
  add(next_id_++, {std::move(group), sampling_});
}

void Generator::add(int64_t id, GenerationRequest request) {
  request.group.samples.resize(request.sampling->samples);
  request.has_ended.resize(request.sampling->samples);
  std::vector<int64_t> lengths;
  for (const schema::Sample& sample : request.group.samples) {
    lengths.push_back(request.has_ended[lengths.size()] ? ended_length : std::ssize(sample.tokens));
  }
  // A resumed request may lack only the news that it has ended.
  if (std::ranges::count(request.has_ended, false) == 0) {
    hooks_->on_finish(id, Outcome::done);
    return;
  }
  scheduler_.add({id, request.group.prompt.tokens, std::move(lengths),
                  request.sampling->max_new_tokens, request.adapter, request.kv_role,
                  request.cache_scope, request.group.prompt.images,
                  !request.sampling->scores_prompt});
  std::vector<SampleState> samples(request.group.samples.size());
  requests_.emplace(id, RequestState{std::move(request), std::move(samples)});
}

void Generator::cancel(int64_t request, Outcome outcome) {
  const auto found = requests_.find(request);
  if (found == requests_.end()) return;
  found->second.outcome = outcome;
  scheduler_.remove(request);
  finish_if_ended(request);
}

schema::Sample& Generator::sample_of(const SampleId& id) {
  return requests_.at(id.request).request.group.samples[id.sample];
}

bool Generator::is_running(int64_t request) const {
  const auto found = requests_.find(request);
  return found != requests_.end() && !found->second.outcome;
}

bool Generator::is_wanted(const Prediction& prediction) const {
  const auto [request, sample] = prediction.id;
  if (!is_running(request)) return false;
  const RequestState& state = requests_.at(request);
  if (sample == prompt_index) return prediction.position > state.request.scored_prompt_tokens;
  return !state.request.has_ended[sample] && !state.samples[sample].awaits_reply &&
         std::ssize(state.request.group.samples[sample].tokens) == prediction.position;
}

void Generator::run(Deliver deliver, TurnHandler turn_handler) {
  deliver_ = std::move(deliver);
  turn_handler_ = std::move(turn_handler);
  run_loop([&] {
    if (pending_turns_ > 0) receive_replies();
    // The stages need the last `resolved_ids_` to complete their activation caches.
    const bool has_work = !requests_.empty() || has_batches() || !resolved_ids_.empty();
    return model_.parallel().should_continue(has_work, model_.parallel().ep);
  });
}

void Generator::serve(ServingHooks& hooks, std::vector<const model::Adapter*> adapters) {
  hooks_ = &hooks;
  adapters_ = std::move(adapters);
  run_loop([&] {
    const bool has_work = !requests_.empty() || has_batches();
    return hooks.poll_requests(model_.parallel().ep.all_reduce_flags(has_work ? 1 : 0) != 0);
  });
}

void Generator::run_loop(const std::function<bool()>& should_continue) {
  constexpr const char* item = "batch";
  const model::ParallelContext& parallel = model_.parallel();
  ModelRunner runner(model_, options_, activations_, hooks_, adapters_);
  const auto task = dataflow::make_task([&](dataflow::Ports& ports) {
    const auto message = ports.take_or_default<comm::Message>(item);
    if (!parallel.is_last_stage()) {
      ports.emit(item, forward_batch(message, runner));
      return;
    }
    complete_batch(message, runner);
    if (should_continue()) {
      ports.emit(item, launch_batch(runner));
    } else {
      ports.finish();
    }
  });
  std::vector<dataflow::Node> nodes;
  std::vector<schema::Edge> edges;
  const auto name = [&](int64_t stage) { return concat("sample ", stage % parallel.pp()); };
  for (int64_t stage = 0; stage < parallel.pp(); ++stage) {
    nodes.push_back({name(stage), task.get(), parallel.stages[stage]});
    // The edge into the last stage starts with `pp` empty items, and each lets that stage launch
    // one batch.
    edges.push_back({.from = name(stage),
                     .to = name(stage + 1),
                     .item = item,
                     .credits = parallel.pp() + 1,
                     .initial_items = (stage + 2) % parallel.pp() == 0 ? parallel.pp() : 0});
  }
  const auto run = [&] { parallel.run(nodes, edges); };
  // transformers' models and a server's vision tower need all threads for ATen's operations.
  if (!model_.spec().is_native() || (hooks_ != nullptr && model_.spec().architecture->images)) {
    run();
  } else {
    model_.kernels().with_thread_team(run);
  }
}

SchedulerOutput::ExpertStep Generator::agree_on_step(
    const std::vector<ScheduledTokens>& chunks) const {
  const comm::ProcessGroup& ep = model_.parallel().ep;
  if (ep.size() == 1) return {};
  // A replica sets the flag of the power of two that covers its tokens, so the highest such flag
  // covers every replica's. The top flag rules out an exchange of fixed size, which is only for
  // decoding steps that look ahead and whose rows all use the same expert weights.
  constexpr std::uint64_t irregular_flag = std::uint64_t{1} << 63U;
  std::uint64_t tokens = 0;
  bool is_regular = looks_ahead_;
  for (const ScheduledTokens& chunk : chunks) {
    const int64_t adapter = requests_.at(chunk.request).request.adapter;
    tokens += chunk.tokens.size;
    is_regular &=
        chunk.tokens.size <= 1 && (adapter == 0 || !adapters_.at(adapter - 1)->adapts_experts());
  }
  const std::uint64_t flags = ep.all_reduce_flags((tokens > 0 ? std::bit_ceil(tokens) : 0) |
                                                  (is_regular ? 0 : irregular_flag));
  const auto rows = static_cast<int64_t>(std::bit_floor(flags & ~irregular_flag));
  const bool is_fixed =
      flags < irregular_flag &&
      ep.size() * rows * count_routed_values(model_.spec()) <= schema::max_gathered_values;
  return {rows > 0 ? 1 : 0, is_fixed ? rows : 0};
}

comm::Message Generator::launch_batch(const ModelRunner& runner) {
  std::vector<ScheduledTokens> chunks = scheduler_.schedule();
  const SchedulerOutput::ExpertStep experts = agree_on_step(chunks);
  is_idle_ = chunks.empty() && experts.runs == 0;
  if (is_idle_ && resolved_ids_.empty()) return {};
  InFlightBatch& batch = in_flight_.emplace_back();
  batch.scheduled.experts = experts;
  batch.scheduled.resolved_ids = std::exchange(resolved_ids_, {});
  // The batch is sorted by adapter, so that each adapter's weights are read once.
  std::multimap<int64_t, ScheduledTokens*> by_adapter;
  for (ScheduledTokens& chunk : chunks)
    by_adapter.emplace(requests_.at(chunk.request).request.adapter, &chunk);
  for (const auto& [adapter, chunk] : by_adapter) add_to_batch(batch, std::move(*chunk));

  model::Tensor sampled_ids;
  if (sampling_batch_ && !batch.scheduled.pending.empty()) {
    sampling_batch_->feeds_next_batch = true;
    sampled_ids = sampling_batch_->samples.ids();
  }
  return make_batch_message(encode(batch.scheduled),
                            runner.make_first_input(batch.scheduled, sampled_ids));
}

void Generator::add_to_batch(InFlightBatch& batch, ScheduledTokens chunk) {
  RequestState& state = requests_.at(chunk.request);
  if (!std::exchange(state.has_started, true) && hooks_ != nullptr)
    hooks_->on_start(chunk.request, chunk.tokens.first);
  auto& [imports, packed, adapted, exports, pending, resolved_ids, experts] = batch.scheduled;
  if (chunk.kv_role != KvTransferRole::none) ++state.transfers_in_flight;
  if (chunk.kv_role == KvTransferRole::consumer) {
    imports.push_back({chunk.request, std::move(chunk.keys), chunk.state.to});
    return;
  }
  if (chunk.kv_role == KvTransferRole::producer)
    exports.push_back({chunk.request, chunk.keys, chunk.state.to});

  const GenerationRequest& request = state.request;
  const Range rows = {std::ssize(packed.ids), chunk.tokens.size};
  if (!adapted.empty() && adapted.back().adapter == request.adapter) {
    adapted.back().rows.size += rows.size;
  } else if (request.adapter > 0) {
    adapted.push_back({rows, request.adapter});
  }
  const bool is_prompt = chunk.sample == prompt_index;
  const auto& tokens =
      is_prompt ? request.group.prompt.tokens : request.group.samples[chunk.sample].tokens;
  const int64_t known_end = std::min(chunk.tokens.end(), std::ssize(tokens));
  packed.segments.push_back({rows, std::move(chunk.keys), chunk.state});
  if (is_prompt) encode_images(chunk.request, chunk.tokens);
  packed.add_images(request.group.prompt.images);
  packed.ids.insert(packed.ids.end(), tokens.begin() + chunk.tokens.first,
                    tokens.begin() + known_end);
  if (known_end < chunk.tokens.end()) {
    pending.push_back({rows.end() - 1, state.samples[chunk.sample].pending_index});
    packed.ids.push_back(0);
  }
  for (int64_t row = 0; is_prompt && request.sampling->scores_prompt && row < rows.size; ++row) {
    if (const int64_t next = chunk.tokens.first + row + 1; next < std::ssize(tokens))
      batch.predictions.push_back({{chunk.request, prompt_index}, next, rows.first + row});
  }
  for (int64_t sample = chunk.sampled.first; sample < chunk.sampled.end(); ++sample) {
    batch.predictions.push_back(
        {{chunk.request, sample}, is_prompt ? 0 : chunk.tokens.end(), rows.end() - 1});
  }
}

void Generator::encode_images(int64_t request, Range positions) {
  std::vector<schema::ImageSpan>& spans = requests_.at(request).request.group.prompt.images;
  for (const schema::ImageSpan& needed : spans) {
    if (hooks_ == nullptr || needed.features || intersect(needed.tokens, positions).size == 0)
      continue;
    const schema::ResultRef features = hooks_->encode_image(request, needed.key);
    for (schema::ImageSpan& span : spans) {
      if (span.key == needed.key) span.features = features;
    }
  }
}

void Generator::complete_batch(const comm::Message& message, ModelRunner& runner) {
  if (message.tensors.empty()) {
    finish_sampling();
    return;
  }
  InFlightBatch batch = std::move(in_flight_.front());
  in_flight_.pop_front();
  const model::Tensor residual = runner.execute(batch.scheduled, input_of(message));
  finish_sampling();
  launch_sampling(std::move(batch), residual);
}

std::vector<model::SampleRequest> Generator::make_sample_requests(
    const std::vector<Prediction>& predictions) {
  std::vector<model::SampleRequest> made;
  std::vector<GrammarMatchers::Query> queries;
  std::vector<std::size_t> queried;  // the index in `made` of each query
  for (const auto& [id, position, row] : predictions) {
    const GenerationRequest& request = requests_.at(id.request).request;
    const SamplingParams& sampling = *request.sampling;
    if (id.sample != prompt_index && !sampling.grammar.empty()) {
      queries.push_back({{id.request, id.sample}, &sample_of(id), &sampling});
      queried.push_back(made.size());
    }
    made.push_back(id.sample == prompt_index
                       ? make_score_request(sampling, request.group.prompt.tokens[position], row)
                       : make_sample_request(sampling, request.group, id.sample, row));
    if (request.adapter > 0) made.back().adapter = adapters_.at(request.adapter - 1);
  }
  const std::vector<std::span<const int32_t>> allowed = matchers_.find_allowed(queries);
  for (std::size_t at = 0; at < allowed.size(); ++at) made[queried[at]].allowed = allowed[at];
  return made;
}

void Generator::launch_sampling(InFlightBatch batch, const model::Tensor& residual) {
  std::erase_if(batch.predictions, [&](const Prediction& each) { return !is_wanted(each); });
  model::PendingSamples samples =
      sampler_.launch(residual, make_sample_requests(batch.predictions), keep_masks_, activations_);
  const bool is_ahead = looks_ahead_ && extend_ahead(batch.predictions);
  sampling_batch_.emplace(SamplingBatch{std::move(batch), std::move(samples)});
  // If no sample continues here, a later wait would only delay last tokens and KV hand-offs.
  if (!is_ahead) finish_sampling();
}

bool Generator::extend_ahead(const std::vector<Prediction>& predictions) {
  bool has_extended = false;
  for (int64_t index = 0; index < std::ssize(predictions); ++index) {
    const auto& [id, position, row] = predictions[index];
    RequestState& state = requests_.at(id.request);
    if (id.sample == prompt_index || position + 1 == state.request.sampling->max_new_tokens ||
        state.request.kv_role == KvTransferRole::producer)
      continue;
    state.samples[id.sample].pending_index = index;
    scheduler_.extend_sample(id.request, id.sample, position + 1);
    has_extended = true;
  }
  return has_extended;
}

void Generator::finish_sampling() {
  if (!sampling_batch_) return;
  auto [batch, samples, feeds_next_batch] = std::move(*sampling_batch_);
  sampling_batch_.reset();
  model::SamplerOutput output = samples.wait();
  process_outputs(batch.predictions, output);
  if (feeds_next_batch) resolved_ids_ = std::move(output.ids);
  for (const SchedulerOutput::KvTransfer& transfer : batch.scheduled.imports) {
    hooks_->on_kv_imported(transfer.request);
    --requests_.at(transfer.request).transfers_in_flight;
    finish_if_ended(transfer.request);
  }
  for (const SchedulerOutput::KvTransfer& transfer : batch.scheduled.exports) {
    RequestState& state = requests_.at(transfer.request);
    const bool is_unfinished = std::ranges::count(state.request.has_ended, false) > 0;
    if (!state.outcome) state.outcome = is_unfinished ? Outcome::handed_over : Outcome::done;
    --state.transfers_in_flight;
    finish_if_ended(transfer.request);
  }
}

std::vector<std::size_t> Generator::append_tokens(const std::vector<Prediction>& predictions,
                                                  model::SamplerOutput& output) {
  for (std::size_t index = 0; index < predictions.size(); ++index) {
    // A prompt may hold a banned id, whose log-probability is rightly -infinity.
    const float log_prob = output.log_probs[index];
    if (predictions[index].id.sample == prompt_index ? !std::isnan(log_prob)
                                                     : std::isfinite(log_prob))
      continue;
    if (hooks_ == nullptr) throw_not_finite(model_);
    cancel(predictions[index].id.request, Outcome::not_finite);
  }
  std::vector<std::size_t> appended;
  for (std::size_t index = 0; index < predictions.size(); ++index) {
    const SampleId& id = predictions[index].id;
    if (!is_running(id.request)) continue;
    GenerationRequest& request = requests_.at(id.request).request;
    const auto token = static_cast<schema::TokenId>(output.ids[index]);
    if (id.sample == prompt_index) {
      ++request.scored_prompt_tokens;
      hooks_->on_token(id.request,
                       {prompt_index, token, std::max(output.log_probs[index], least_log_prob),
                        std::move(output.top_logprobs[index])});
      continue;
    }
    appended.push_back(index);
    schema::Sample& sample = sample_of(id);
    sample.tokens.push_back(token);
    sample.mask.push_back(true);
    sample.log_probs.push_back(output.log_probs[index]);
    sample.versions.push_back(model_.weights().version());
    if (keep_masks_ && request.sampling->needs_masks())
      sample.sampling_masks.push_back(std::move(output.sampling_masks.at(index)));
  }
  return appended;
}

void Generator::process_outputs(const std::vector<Prediction>& predictions,
                                model::SamplerOutput& output) {
  const std::vector<std::size_t> appended = append_tokens(predictions, output);
  if (!appended.empty()) is_idle_ = false;
  std::vector<std::pair<const schema::Sample*, const SamplingParams*>> samples;
  for (const std::size_t index : appended) {
    const SampleId& id = predictions[index].id;
    samples.emplace_back(&sample_of(id), requests_.at(id.request).request.sampling.get());
  }
  const std::vector<bool> stops = find_stops(samples, detokenize_);

  for (std::size_t at = 0; at < appended.size(); ++at) {
    const SampleId& id = predictions[appended[at]].id;
    RequestState& state = requests_.at(id.request);
    const int64_t limit = state.request.sampling->max_new_tokens;
    schema::Sample& sample = sample_of(id);
    const bool is_complete = stops[at] && !matchers_.has_failed({id.request, id.sample});
    sample.finish = is_complete ? schema::FinishReason::stop : schema::FinishReason::length;
    if (is_complete && state.request.sampling->has_turns) {
      const schema::Group& group = state.request.group;
      turn_handler_.send_turn(
          id.request, {group.step, group.prompt.row, id.sample, newest_turn(sample, limit)});
      ++pending_turns_;
      state.samples[id.sample].awaits_reply = true;
      scheduler_.pause_sample(id.request, id.sample);
      matchers_.release({id.request, id.sample});
      continue;
    }
    const bool ends = stops[at] || std::ssize(sample.tokens) == limit;
    if (hooks_ != nullptr) {
      hooks_->on_token(id.request,
                       {id.sample, sample.tokens.back(), sample.log_probs.back(),
                        std::move(output.top_logprobs[appended[at]]),
                        ends ? std::optional(sample.finish) : std::nullopt,
                        sample.sampling_masks.empty() ? nullptr : &sample.sampling_masks.back()});
      sample.sampling_masks.clear();
    }
    update_scheduler(id, ends);
  }
}

void Generator::receive_replies() {
  const Seconds timeout = is_idle_ && !has_batches() ? idle_wait() : Seconds(0);
  const std::vector<TurnReply> replies =
      model_.parallel().tp.all_gather_json(turn_handler_.receive_replies(timeout)).front();
  for (const auto& [request, index, tokens] : replies) {
    --pending_turns_;
    requests_.at(request).samples[index].awaits_reply = false;
    schema::Sample& sample = sample_of({request, index});
    const int64_t size = std::ssize(sample.tokens) + std::ssize(tokens);
    if (tokens.empty() || size >= sampling_->max_new_tokens) {
      if (!tokens.empty()) sample.finish = schema::FinishReason::length;
      update_scheduler({request, index}, true);
      continue;
    }
    sample.tokens.insert(sample.tokens.end(), tokens.begin(), tokens.end());
    sample.mask.resize(size);
    sample.log_probs.resize(size);
    sample.versions.resize(size, model_.weights().version());
    if (!sample.sampling_masks.empty()) sample.sampling_masks.resize(size);
    update_scheduler({request, index}, false);
  }
}

void Generator::update_scheduler(const SampleId& id, bool ends) {
  RequestState& state = requests_.at(id.request);
  state.request.has_ended[id.sample] = ends;
  // The scheduler drops a producer request as soon as its prefill is scheduled.
  if (state.request.kv_role == KvTransferRole::producer) return;
  if (!ends) {
    scheduler_.extend_sample(id.request, id.sample, std::ssize(sample_of(id).tokens));
    return;
  }
  if (hooks_ != nullptr) scheduler_.cache_sample(id.request, sample_of(id).tokens);
  if (scheduler_.end_sample(id.request, id.sample)) {
    state.outcome = Outcome::done;
    finish_if_ended(id.request);
  }
}

void Generator::finish_if_ended(int64_t request) {
  const std::optional<Outcome> outcome = requests_.at(request).outcome;
  if (!outcome || requests_.at(request).transfers_in_flight > 0) return;
  RequestState state = std::move(requests_.extract(request).mapped());
  for (int64_t sample = 0; sample < std::ssize(state.samples); ++sample)
    matchers_.release({request, sample});
  if (hooks_ != nullptr) {
    hooks_->on_finish(request, *outcome);
  } else {
    deliver_(std::move(state.request.group));
  }
}

}  // namespace rollmesh::generate
