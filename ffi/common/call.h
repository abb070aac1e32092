// One call of a handler: operands, results and attributes by name, each checked as it is fetched.
// A failed check throws std::invalid_argument, which the handler returns to XLA as an error.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "common/buffer.h"

struct XLA_FFI_Attrs;

namespace jaxdense {

// The shape after the group axes, flattened to a matrix: the last axis gives the columns.
struct Shape {
  int64_t rows, columns;
};

// The element types that an operand may have.
class Types {
 public:
  constexpr Types(DType type) : mask_(1u << static_cast<int>(type)) {}
  constexpr Types(std::initializer_list<DType> types) {
    for (DType type : types) mask_ |= Types(type).mask_;
  }
  constexpr bool Has(DType type) const { return mask_ & Types(type).mask_; }

 private:
  uint32_t mask_ = 0;
};

inline constexpr Types kFloating = {DType::kF16, DType::kBF16, DType::kF32, DType::kF64};
inline constexpr Types kWideFloating = {DType::kF32, DType::kF64};

inline DType RealFor(DType storage) { return storage == DType::kF64 ? storage : DType::kF32; }

// The name of the `index`th member of a list of operands.
inline std::string Numbered(std::string_view name, int index) {
  return std::string(name) + std::to_string(index);
}

[[noreturn]] void Refuse(const std::string& message);

class Call {
 public:
  struct Argument {
    void* data;
    DType dtype;
    const int64_t* dims;
    int64_t rank;
    bool is_result;
    std::string_view name = {};
    uint64_t digest = 0;
    Shape shape = {1, 1};
    mutable bool is_fetched = false;
  };

  // The attributes "names" (operands, then results) and "group_axes" say how to read `arguments`.
  Call(std::vector<Argument> arguments, const XLA_FFI_Attrs* attributes);

  int64_t groups() const { return groups_; }
  bool Has(std::string_view name) const { return Find(name) != nullptr; }
  Shape ShapeOf(std::string_view name) const { return Get(name).shape; }
  int64_t SizeOf(std::string_view name) const;
  DType TypeOf(std::string_view name) const { return Get(name).dtype; }
  // How many operands `name`0, `name`1, ... there are; at least one and at most `limit`.
  int CountOf(std::string_view name, int limit) const;

  Buffer Input(std::string_view name, int64_t size, Types types);
  Buffer Output(std::string_view name, int64_t size, Types types);
  Buffer OptionalInput(std::string_view name, int64_t size, Types types);
  Buffer OptionalOutput(std::string_view name, int64_t size, Types types);
  // An operand that XLA has aliased to the result "new_<name>".
  Buffer InPlace(std::string_view name, int64_t size, Types types);
  // The buffer at a position, be it an operand, a result, or an operand that is overwritten.
  Buffer At(size_t position, int64_t size, Types types);
  // The result "scratch", which holds partial sums of `size` elements each. The caller's choice of
  // its length sets `parts`, so the order of every sum depends on shapes alone.
  Buffer Scratch(int64_t size, DType type, int64_t* parts);

  int64_t Integer(std::string_view name, int64_t lowest, int64_t highest) const;
  bool Flag(std::string_view name) const { return Integer(name, 0, 1); }
  std::vector<int64_t> Integers(std::string_view name) const;
  std::string_view Text(std::string_view name) const;
  double Number(std::string_view name) const;
  // The position of a string attribute among `choices`, as an enumerator.
  template <class Enum>
  Enum Choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
    return static_cast<Enum>(IndexOf(name, choices));
  }

  // Calls visit(data, bytes) for each result.
  template <class Visit>
  void ForEachResult(const Visit& visit) const {
    for (const Argument& argument : arguments_) {
      int64_t bytes = ByteWidth(argument.dtype);
      for (int64_t axis = 0; axis < argument.rank; ++axis) bytes *= argument.dims[axis];
      if (argument.is_result) visit(argument.data, bytes);
    }
  }

  // A buffer that nothing fetched is a mistake, and a result that nothing would write.
  void CheckAllFetched() const;

 private:
  const Argument* Find(std::string_view name) const;
  const Argument& Get(std::string_view name) const;
  Buffer Fetch(const Argument* found, int64_t size, Types types, bool is_result);
  int IndexOf(std::string_view name, std::initializer_list<std::string_view> choices) const;

  std::vector<Argument> arguments_;
  const XLA_FFI_Attrs* attributes_;
  const int64_t* group_dims_ = nullptr;
  int64_t group_axes_ = 0;
  int64_t groups_ = 1;
};

}  // namespace jaxdense
