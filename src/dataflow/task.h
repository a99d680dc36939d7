#pragma once

#include <any>
#include <memory>
#include <string_view>
#include <utility>

namespace rollmesh::dataflow {

// A task's access to its input and output edges during one firing, which is one call of
// `Task::fire`. An edge is addressed by the name of the item that it carries.
class Ports {
 public:
  // Returns the first item of an input without removing it. The task fires again on an item that it
  // has not removed, which is how a task loops or makes many outputs from one input.
  template <class T>
  T& peek(std::string_view item) {
    return std::any_cast<T&>(front(item));
  }

  // Removes and returns the first item of an input.
  template <class T>
  T take(std::string_view item) {
    T value = std::move(peek<T>(item));
    drop(item);
    return value;
  }

  // Like `take`, but returns `T()` for an empty item, such as one of an edge's initial items.
  template <class T>
  T take_or_default(std::string_view item) {
    if (!front(item).has_value()) front(item) = T();
    return take<T>(item);
  }

  // Removes the first item of an input without reading it, which returns a credit to its producer.
  virtual void drop(std::string_view item) = 0;

  // Sends `value` on every output edge that carries `item`. Each edge is only guaranteed to have
  // room for one item per firing. A value for another worker must be a comm::Message, or be empty.
  virtual void emit(std::string_view item, std::any value) = 0;

  // Ends this node after the current firing. Only sources and nodes that break a cycle need this.
  // Any other node ends once one of its inputs is empty and all producers of that input have ended.
  virtual void finish() = 0;

  // Throws if another task of this process has failed. A long firing should call it periodically.
  virtual void check_cancelled() const = 0;

 protected:
  ~Ports() = default;
  virtual std::any& front(std::string_view item) = 0;
};

// The work of one node of a dataflow graph.
class Task {
 public:
  virtual ~Task() = default;

  // Does one unit of work. The executor calls this when every input has an item and every output
  // has a credit, so a task never blocks on an edge.
  virtual void fire(Ports& ports) = 0;
};

// Wraps a callable that takes `Ports&` as a Task.
template <class Fire>
std::unique_ptr<Task> make_task(Fire fire) {
  struct FunctionTask final : Task {
    explicit FunctionTask(Fire function) : function(std::move(function)) {}
    void fire(Ports& ports) override { function(ports); }
    Fire function;
  };
  return std::make_unique<FunctionTask>(std::move(fire));
}

}  // namespace rollmesh::dataflow
