#pragma once

#include "calls/host.h"

// A group as a command's argument. What a worker holds of it goes straight from there, and the
// controller sends only what later calls have said of it.
namespace rollmesh::calls {

// The command must keep `group.whole` among its inputs.
Json send_group(spec::Group group);
spec::Group receive_group(Host& host, const Json& sent);

}  // namespace rollmesh::calls
