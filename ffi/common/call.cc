#include "common/call.h"

#include <stdexcept>

#include "xla/ffi/api/c_api.h"

namespace jaxdense {
namespace {

// Buffer::operator[] and CUDA's grids count groups in 32 bits.
constexpr int64_t kMaxGroups = INT32_MAX;

[[noreturn]] void RefuseNamed(std::string_view name, const std::string& problem) {
  Refuse("'" + std::string(name) + "' " + problem);
}

// The last eight characters, which tell most names apart in one comparison.
uint64_t Digest(std::string_view name) {
  uint64_t digest = 0;
  for (const char letter : name) digest = digest << 8 | static_cast<uint8_t>(letter);
  return digest;
}

// XLA sorts the attributes by name.
const void* FindAttribute(const XLA_FFI_Attrs* all, std::string_view name, XLA_FFI_AttrType type) {
  for (int64_t low = 0, high = all->size; low < high;) {
    const int64_t i = (low + high) / 2;
    const std::string_view other(all->names[i]->ptr, all->names[i]->len);
    const int order =
        other.empty() || other[0] == name[0] ? other.compare(name) : other[0] - name[0];
    if (order == 0) {
      if (all->types[i] != type) RefuseNamed(name, "is an attribute of the wrong type");
      return all->attrs[i];
    }
    order < 0 ? low = i + 1 : high = i;
  }
  RefuseNamed(name, "is a required attribute");
}

template <class T>
T ScalarAttribute(const XLA_FFI_Attrs* all, std::string_view name, XLA_FFI_DataType type) {
  auto* scalar =
      static_cast<const XLA_FFI_Scalar*>(FindAttribute(all, name, XLA_FFI_AttrType_SCALAR));
  if (scalar->dtype != type) RefuseNamed(name, "is an attribute of the wrong type");
  return *static_cast<const T*>(scalar->value);
}

}  // namespace

void Refuse(const std::string& message) { throw std::invalid_argument(message); }

Call::Call(std::vector<Argument> arguments, const XLA_FFI_Attrs* attributes)
    : arguments_(std::move(arguments)), attributes_(attributes) {
  if (arguments_.empty() || !arguments_.back().is_result) Refuse("the call has no result");
  group_axes_ = Integer("group_axes", 0, INT32_MAX);
  std::string_view names = Text("names");
  for (Argument& argument : arguments_) {
    argument.name = names.substr(0, names.find(' '));
    argument.digest = Digest(argument.name);
    if (argument.name.empty()) RefuseNamed("names", "lists fewer buffers than the call has");
    names.remove_prefix(Min(names.size(), argument.name.size() + 1));
    if (argument.rank < group_axes_) RefuseNamed(argument.name, "lacks the group axes");
    for (int64_t axis = 0; axis < argument.rank; ++axis) {
      if (argument.dims[axis] == 0) RefuseNamed(argument.name, "is empty");
      Shape& shape = argument.shape;
      if (axis >= group_axes_) shape = {shape.rows * shape.columns, argument.dims[axis]};
    }
  }
  if (!names.empty()) RefuseNamed("names", "lists more buffers than the call has");
  group_dims_ = arguments_.back().dims;
  for (int64_t axis = 0; axis < group_axes_; ++axis) groups_ *= group_dims_[axis];
  if (groups_ > kMaxGroups) Refuse("more than 2^31 - 1 groups");
}

const Call::Argument* Call::Find(std::string_view name) const {
  const uint64_t digest = Digest(name);
  for (const Argument& argument : arguments_) {
    if (argument.digest == digest && argument.name == name) return &argument;
  }
  return nullptr;
}

const Call::Argument& Call::Get(std::string_view name) const {
  const Argument* argument = Find(name);
  if (!argument) RefuseNamed(name, "is required");
  return *argument;
}

int64_t Call::SizeOf(std::string_view name) const {
  const Shape shape = ShapeOf(name);
  return shape.rows * shape.columns;
}

int Call::CountOf(std::string_view name, int limit) const {
  Get(Numbered(name, 0));
  int count = 1;
  while (Has(Numbered(name, count))) ++count;
  if (count > limit) RefuseNamed(name, "has more than " + std::to_string(limit) + " members");
  return count;
}

Buffer Call::Fetch(const Argument* found, int64_t size, Types types, bool is_result) {
  if (!found) return {};
  const Argument& argument = *found;
  const std::string_view name = argument.name;
  if (argument.is_result != is_result) {
    RefuseNamed(name, is_result ? "must be a result" : "must be an operand");
  }
  if (!types.Has(argument.dtype)) RefuseNamed(name, "has the wrong element type");
  if (const int64_t has = argument.shape.rows * argument.shape.columns; has != size) {
    RefuseNamed(
        name, "has " + std::to_string(has) + " elements a group, expected " + std::to_string(size));
  }
  // An operand may have size 1 on group axes before and after one unbroken run of full ones.
  Buffer buffer{argument.data, size, 1, 1, argument.dtype};
  for (int64_t axis = 0; axis < group_axes_; ++axis) {
    const int64_t full = group_dims_[axis];
    if (full == 1 && argument.dims[axis] == 1) continue;
    if (argument.dims[axis] == full && buffer.repeat == 1) {
      buffer.count *= full;
    } else if (argument.dims[axis] == 1 && !is_result) {
      if (buffer.count > 1) buffer.repeat *= full;
    } else {
      RefuseNamed(name, "has group axes that do not match the call's");
    }
  }
  argument.is_fetched = true;
  return buffer;
}

Buffer Call::Input(std::string_view name, int64_t size, Types types) {
  return Fetch(&Get(name), size, types, false);
}

Buffer Call::Output(std::string_view name, int64_t size, Types types) {
  return Fetch(&Get(name), size, types, true);
}

Buffer Call::OptionalInput(std::string_view name, int64_t size, Types types) {
  return Fetch(Find(name), size, types, false);
}

Buffer Call::OptionalOutput(std::string_view name, int64_t size, Types types) {
  return Fetch(Find(name), size, types, true);
}

Buffer Call::InPlace(std::string_view name, int64_t size, Types types) {
  const Buffer input = Input(name, size, types);
  const Buffer output = Output("new_" + std::string(name), size, input.dtype);
  if (input.data != output.data) RefuseNamed(name, "must be aliased to its result");
  return output;
}

Buffer Call::At(size_t position, int64_t size, Types types) {
  if (position >= arguments_.size()) Refuse("the call has too few buffers");
  const Argument& argument = arguments_[position];
  if (Has("new_" + std::string(argument.name))) return InPlace(argument.name, size, types);
  return Fetch(&argument, size, types, argument.is_result);
}

Buffer Call::Scratch(int64_t size, DType type, int64_t* parts) {
  *parts = Max<int64_t>(1, SizeOf("scratch") / size);
  return Output("scratch", *parts * size, type);
}

int64_t Call::Integer(std::string_view name, int64_t lowest, int64_t highest) const {
  const auto value = ScalarAttribute<int64_t>(attributes_, name, XLA_FFI_DataType_S64);
  if (value < lowest || value > highest) RefuseNamed(name, "is out of range");
  return value;
}

std::vector<int64_t> Call::Integers(std::string_view name) const {
  auto* array =
      static_cast<const XLA_FFI_Array*>(FindAttribute(attributes_, name, XLA_FFI_AttrType_ARRAY));
  if (array->dtype != XLA_FFI_DataType_S64) RefuseNamed(name, "is an attribute of the wrong type");
  const auto* values = static_cast<const int64_t*>(array->data);
  return {values, values + array->size};
}

double Call::Number(std::string_view name) const {
  return ScalarAttribute<double>(attributes_, name, XLA_FFI_DataType_F64);
}

std::string_view Call::Text(std::string_view name) const {
  auto* span = static_cast<const XLA_FFI_ByteSpan*>(
      FindAttribute(attributes_, name, XLA_FFI_AttrType_STRING));
  return {span->ptr, span->len};
}

int Call::IndexOf(std::string_view name, std::initializer_list<std::string_view> choices) const {
  const std::string_view value = Text(name);
  for (const std::string_view& choice : choices) {
    if (choice == value) return static_cast<int>(&choice - choices.begin());
  }
  RefuseNamed(name, "has the unknown value '" + std::string(value) + "'");
}

void Call::CheckAllFetched() const {
  for (const Argument& argument : arguments_) {
    if (!argument.is_fetched) RefuseNamed(argument.name, "is not expected here");
  }
}

}  // namespace jaxdense
