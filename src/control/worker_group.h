#pragma once

#include "control/worker_pool.h"
#include "schema/parallel/placement.h"

namespace rollmesh::control {

// Some of a pool's workers, as a mesh of dp replicas that have pp * tp workers each. Groups split a
// pool where their meshes are apart, and share it where they overlap.
//
// A command for a replica goes to all its workers, and the first of its last stage answers.
class WorkerGroup {
 public:
  WorkerGroup(WorkerPool& pool, schema::Placement placement);
  // All of the pool, with a replica on each worker.
  explicit WorkerGroup(WorkerPool& pool);

  [[nodiscard]] WorkerPool& pool() const { return *pool_; }
  [[nodiscard]] const schema::Placement& placement() const { return placement_; }
  [[nodiscard]] int64_t replicas() const { return placement_.options.dp; }

  // Every worker answers, in the slot of its place in the mesh.
  [[nodiscard]] Future run_on_all(const std::string& call, const Message& arguments) const;
  // The same for those places alone, each with arguments of its own.
  [[nodiscard]] Future run_on_each(const std::string& call,
                                   std::map<int64_t, Message> arguments) const;
  [[nodiscard]] Future run_on_replica(int64_t replica, const std::string& call,
                                      const Message& arguments,
                                      std::vector<schema::ResultRef> inputs = {}) const;

  struct Item {
    Json value;
    int64_t tokens;
  };
  // Gives the replicas about equal tokens. Each item gets an answer, in the slot of its index.
  [[nodiscard]] Future run_split(const std::string& call, const Message& arguments,
                                 std::vector<Item> items) const;

 private:
  void add_orders(std::vector<WorkerCommand>& orders, int64_t replica, WorkerCommand order) const;

  WorkerPool* pool_;
  schema::Placement placement_;
};

}  // namespace rollmesh::control
