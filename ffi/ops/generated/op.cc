#include "ops/generated/op.h"

#include <cstring>

#include "common/call.h"

namespace jaxdense {

GeneratedArgs GeneratedArgs::Parse(Call& call) {
  GeneratedArgs args{{call.Text("digest"), call.Text("entry"), call.Text("code"),
                      static_cast<int>(call.Integer("shared_bytes", 0, 1 << 20))}};
  // The kernel has each buffer's size and type compiled in, and whether there may be groups.
  const bool has_groups = call.Flag("has_groups");
  const int64_t groups = call.groups();
  if (groups > 1 && !has_groups) Refuse("the kernel was compiled for one group");
  args.blocks = groups * call.Integer("blocks", 1, INT32_MAX / groups);
  args.threads = call.Integer("threads", 32, 1024);
  args.cluster = call.Integer("cluster", 1, 16);
  args.together = call.Integer("together", 1, args.blocks);
  const std::vector<int64_t> sizes = call.Integers("sizes"), types = call.Integers("types");
  if (sizes.size() != types.size()) Refuse("'sizes' and 'types' must have one length");

  const size_t count = sizes.size();
  args.words.resize(has_groups ? 2 * count : count);
  std::vector<Buffer> buffers(count);
  for (size_t i = 0; i < count; ++i) {
    if (types[i] < 1 || types[i] >= static_cast<int>(DType::kUnsupported))
      Refuse("'types' is out of range");
    const Buffer& buffer = buffers[i] = call.At(i, sizes[i], static_cast<DType>(types[i]));
    if (buffer.count != 1 && buffer.count != groups) Refuse("only all groups may share an operand");
    args.words[i] = reinterpret_cast<uintptr_t>(buffer.data);
    if (sizes[i] >= 4 && args.words[i] % 16) Refuse("a buffer does not start on 16 bytes");
    if (buffer.count > 1) args.words[count + i] = buffer.size * ByteWidth(buffer.dtype);
  }

  // Four numbers for each tensor: its buffer, its columns, its box's rows, and whether it rounds.
  const std::vector<int64_t> boxes = call.Integers("boxes");
  for (size_t i = 0; i < boxes.size(); i += 4) {
    if (i + 4 > boxes.size() || static_cast<size_t>(boxes[i]) >= count || boxes[i + 1] < 1)
      Refuse("'boxes' is out of range");
    const Buffer& buffer = buffers[boxes[i]];
    args.tensors.push_back({buffer.data, buffer.dtype, buffer.count, buffer.size / boxes[i + 1],
                            boxes[i + 1], static_cast<int>(boxes[i + 2]), boxes[i + 3] != 0});
  }
  return args;
}

std::vector<TensorMap> GeneratedArgs::Argument(void (*encode)(const TensorLayout&,
                                                              TensorMap&)) const {
  const size_t bytes = words.size() * sizeof(uint64_t);
  std::vector<TensorMap> argument(tensors.size() + CeilDiv(bytes, sizeof(TensorMap)));
  for (size_t i = 0; i < tensors.size(); ++i) encode(tensors[i], argument[i]);
  std::memcpy(argument.data() + tensors.size(), words.data(), bytes);
  return argument;
}

}  // namespace jaxdense
