#pragma once

#include "calls/held_tensors.h"
#include "control/worker_group.h"

namespace rollmesh::calls {

struct SavedFiles {
  // The checksums of the files that workers wrote, by path. See `WorkerHooks::checksum_file`.
  std::map<std::string, std::string> checksums;
  bool has_overflowed = false;  // the dtype is float16, and a value was too large for it
};

// Writes safetensors files, and returns once they are on the disk. `files` maps each path to the
// names of its tensors, which are saved in `dtype` unless they have one of `saved_dtypes`. The
// bytes do not depend on the placement, nor on who writes them.
//
// The files are dealt out to the workers of `writers`, which write side by side. Each file has one
// writer, to which the other workers send their slices a chunk at a time. Several writers for one
// file would be unsafe on NFS, whose clients write back whole pages and so overwrite each other's
// bytes, and slow on Lustre, where they would compete for locks.
//
// The controller writes a file itself if `writers` is null, if none of them can open the file, or
// if its writer fails. Only the controller throws FileError, so a full disk leaves the workers
// usable.
SavedFiles save_tensors(const model::StateDict& tensors,
                        const std::map<std::string, std::vector<std::string>>& files,
                        at::ScalarType dtype, const control::WorkerGroup* writers,
                        const CancelCheck& check);

control::CommandHandlers save_handlers(WorkerState& state);

}  // namespace rollmesh::calls
