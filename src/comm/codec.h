#pragma once

#include "comm/buffer_pool.h"
#include "comm/mailbox.h"

namespace rollmesh::comm {

Tensor to_bytes(std::string text);
std::string_view to_text(const Tensor& bytes);

// The first part is MessagePack: the body, and the type and shape of each further part.
std::vector<Tensor> encode(Message message, const BufferPool& buffers);
// Of parts that are plain bytes. Throws if they make no sense.
Message decode(const std::vector<Tensor>& parts);

}  // namespace rollmesh::comm
