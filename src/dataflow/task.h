#pragma once

#include <any>
#include <memory>
#include <string_view>
#include <utility>

namespace rollmesh::dataflow {

// A task's view of its edges during one firing. Edges are known by the name of their item.
class Ports {
 public:
  // The first item of an input. Unless it is taken, the task fires on it again, which is how a
  // task loops or makes many items from one.
  template <class T>
  T& peek(std::string_view item) {
    return std::any_cast<T&>(front(item));
  }

  template <class T>
  T take(std::string_view item) {
    T value = std::move(peek<T>(item));
    drop(item);
    return value;
  }

  // The same where the item may be an empty one.
  template <class T>
  T take_or_default(std::string_view item) {
    if (!front(item).has_value()) front(item) = T();
    return take<T>(item);
  }

  // Takes an item for its credit alone.
  virtual void drop(std::string_view item) = 0;

  // Sends to every output of that name. There is room for one item per firing. An item for another
  // worker must be a comm::Message, or empty.
  virtual void emit(std::string_view item, std::any value) = 0;

  // Ends a source, or a loop. Other tasks end when one of their inputs has ended and is empty, so
  // all that was emitted is still received.
  virtual void finish() = 0;

  // A long firing calls this now and then: it throws once another task has failed.
  virtual void check_cancelled() const = 0;

 protected:
  ~Ports() = default;
  virtual std::any& front(std::string_view item) = 0;
};

class Task {
 public:
  virtual ~Task() = default;

  // Runs when each input has an item and each output has room. It never waits for an edge.
  virtual void fire(Ports& ports) = 0;
};

// A task that fires by calling `fire(ports)`.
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
