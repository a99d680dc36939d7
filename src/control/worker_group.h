#pragma once

#include "control/worker_pool.h"
#include "schema/parallel/placement.h"

namespace rollmesh::control {

// Sends commands to the workers of one placement. Several groups may share workers of a pool.
//
// A command for a replica goes to all of its workers. Only the replica's leader responds, which is
// the first tp rank of its last pipeline stage.
class WorkerGroup {
 public:
  // Throws std::invalid_argument unless the mesh is valid and its workers have joined the pool.
  WorkerGroup(WorkerPool& pool, schema::Placement placement);
  // The whole pool, with each worker as a replica of its own.
  explicit WorkerGroup(WorkerPool& pool);

  [[nodiscard]] WorkerPool& pool() const { return *pool_; }
  [[nodiscard]] const schema::Placement& placement() const { return placement_; }
  [[nodiscard]] const schema::DeviceMesh& mesh() const { return placement_.mesh; }
  [[nodiscard]] int64_t replicas() const { return mesh().shape.dp; }
  // The rank of the worker that responds for a replica.
  [[nodiscard]] int64_t leader(int64_t replica) const;

  // Every worker responds, and a response's slot is its worker's position in the mesh.
  [[nodiscard]] Future run_on_all(const std::string& name, const Message& arguments) const;
  // Runs on the workers at the given positions in the mesh, each with its own arguments.
  [[nodiscard]] Future run_on_each(const std::string& name,
                                   std::map<int64_t, Message> arguments) const;
  // The workers that hold `inputs` keep them until the command is done.
  [[nodiscard]] Future run_on_replica(int64_t replica, const std::string& name,
                                      const Message& arguments,
                                      std::vector<schema::ResultRef> inputs = {}) const;

  struct Item {
    Json value;
    int64_t tokens;
  };
  // Divides the items among the replicas so that each gets about as many tokens. Each item gets a
  // response, whose slot is the item's index.
  [[nodiscard]] Future run_split(const std::string& name, const Message& arguments,
                                 std::vector<Item> items) const;

 private:
  // Adds a copy of `command` for each worker of the replica.
  void add_commands(std::vector<WorkerCommand>& commands, int64_t replica,
                    WorkerCommand command) const;

  WorkerPool* pool_;
  schema::Placement placement_;
};

}  // namespace rollmesh::control
