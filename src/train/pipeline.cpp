#include "train/pipeline.h"

#include "base/error.h"

namespace rollmesh::train {
namespace {

constexpr const char* stream = "stream";
constexpr const char* grad = "grad";
constexpr const char* tape = "tape";  // no value: it keeps two nodes of a worker in strict turns

// For stages 0 to 2 of a model that is not tied:
//
//     forward 0 -> forward 1 -> forward and backward 2
//         | 3          | 2            |
//     backward 0 <- backward 1 <------+
//
// The numbers are the credits of edges that delay, and they alone make the schedule 1F1B. A tied
// model's last stage also has `embed`, before the first node, and `embed backward`, after the last.
class Pipeline {
 public:
  Pipeline(const model::Model& decoder, const PipelineStage& stage)
      : decoder_(decoder),
        team_(decoder.parallel()),
        stage_(stage),
        last_(team_.pp() - 1),
        trains_(stage.backward),
        embeds_apart_(decoder.spec().is_tied() && last_ > 0) {}

  void run() {
    // First in line, since the first stage is waiting for it.
    if (embeds_apart_) add("embed", last_, &Pipeline::fire_embed);
    for (int64_t at = 0; at <= last_; ++at) add(forward_name(at), at, &Pipeline::fire_forward);
    for (int64_t at = 0; at < last_; ++at) {
      edges_.push_back({forward_name(at), forward_name(at + 1), stream});
      if (!trains_) continue;
      add(backward_name(at), at, &Pipeline::fire_backward);
      edges_.push_back({backward_name(at + 1), backward_name(at), grad});
      delay(forward_name(at), backward_name(at), team_.pp() - at);
    }
    if (embeds_apart_) {
      edges_.push_back({"embed", forward_name(0), stream, team_.pp()});
      delay("embed", forward_name(last_), team_.pp());
    }
    if (embeds_apart_ && trains_) {
      add("embed backward", last_, &Pipeline::fire_embed_backward);
      edges_.push_back({backward_name(0), "embed backward", grad, team_.pp()});
      delay(forward_name(last_), "embed backward", team_.pp());
    }
    team_.run(nodes_, edges_);
  }

 private:
  [[nodiscard]] std::string forward_name(int64_t at) const {
    return concat(at == last_ && trains_ ? "forward and backward " : "forward ", at);
  }

  [[nodiscard]] std::string backward_name(int64_t at) const {
    return at == last_ ? forward_name(at) : concat("backward ", at);
  }

  void add(std::string name, int64_t at, void (Pipeline::*fire)(dataflow::Ports&, int64_t) const) {
    tasks_.push_back(
        dataflow::make_task([this, fire, index = int64_t{0}](dataflow::Ports& ports) mutable {
          (this->*fire)(ports, index++);
        }));
    nodes_.push_back({std::move(name), tasks_.back().get(), team_.stages[at]});
  }

  void delay(std::string from, std::string to, int64_t credits) {
    edges_.push_back({.from = std::move(from),
                      .to = std::move(to),
                      .item = tape,
                      .credits = credits,
                      .waits_until_full = true});
  }

  [[nodiscard]] Residuals take(dataflow::Ports& ports, const char* item) const {
    Residuals streams = ports.take<comm::Message>(item).tensors;
    for (model::Tensor& each : streams) each = each.to(decoder_.kernels().device());
    return streams;
  }

  // Nothing if there are no more.
  [[nodiscard]] std::optional<Residuals> embed(int64_t index) const {
    if (!stage_.has_batch(index)) return std::nullopt;
    Residuals streams;
    for (const auto& piece : stage_.batch(index).forward) {
      streams.push_back(decoder_.embed(decoder_.make_context(piece->packed)));
    }
    return streams;
  }

  void embed_backward(int64_t index, const Residuals& grads) const {
    const PackedInputs& pieces = stage_.batch(index).backward;
    for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
      decoder_.embed_backward(decoder_.make_context(pieces[piece]->packed), grads.at(piece));
    }
  }

  void run_backward(dataflow::Ports& ports, int64_t index, Residuals grads) const {
    grads = stage_.backward(index, std::move(grads));
    if (team_.stage == 0 && !embeds_apart_) {
      embed_backward(index, grads);
    } else {
      ports.emit(grad, comm::Message{.tensors = std::move(grads)});
    }
  }

  void fire_embed(dataflow::Ports& ports, int64_t index) const {
    if (std::optional<Residuals> streams = embed(index)) {
      ports.emit(stream, comm::Message{.tensors = std::move(*streams)});
      ports.emit(tape, {});
    } else {
      ports.finish();
    }
  }

  void fire_forward(dataflow::Ports& ports, int64_t index) const {
    std::optional<Residuals> input =
        team_.stage == 0 && !embeds_apart_ ? embed(index) : take(ports, stream);
    if (!input) {
      ports.finish();
      return;
    }
    if (team_.is_last_stage() && embeds_apart_) ports.drop(tape);
    Residuals output = stage_.forward(index, std::move(*input));
    if (!team_.is_last_stage()) {
      ports.emit(stream, comm::Message{.tensors = std::move(output)});
    } else if (trains_) {
      run_backward(ports, index, std::move(output));
    }
    ports.emit(tape, {});
  }

  void fire_backward(dataflow::Ports& ports, int64_t index) const {
    ports.drop(tape);
    run_backward(ports, index, take(ports, grad));
  }

  void fire_embed_backward(dataflow::Ports& ports, int64_t index) const {
    ports.drop(tape);
    embed_backward(index, take(ports, grad));
  }

  const model::Model& decoder_;
  const model::ParallelContext& team_;
  const PipelineStage& stage_;
  int64_t last_;
  bool trains_;
  bool embeds_apart_;
  std::vector<std::unique_ptr<dataflow::Task>> tasks_;
  std::vector<dataflow::Node> nodes_;
  std::vector<schema::Edge> edges_;
};

}  // namespace

int64_t count_in_flight(const model::ParallelContext& team) { return team.pp() - team.stage; }

bool should_continue(const model::Model& decoder, bool has_more, bool in_step) {
  const model::ParallelContext& team = decoder.parallel();
  std::vector<int64_t> votes = {has_more ? 1 : 0, team.is_cancelled() ? 1 : 0};
  if (in_step)
    votes = kernels::download<int64_t>(team.dp.all_reduce(decoder.kernels().upload(votes)));
  return votes[0] > 0 && votes[1] == 0;
}

void run_pipeline(const model::Model& decoder, const PipelineStage& stage) {
  Pipeline(decoder, stage).run();
}

}  // namespace rollmesh::train
