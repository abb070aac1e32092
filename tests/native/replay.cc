// Runs the calls on standard input, as test_replay.py writes them, and prints their results' bytes.
// Arguments: the instruction set and the number of threads. Each buffer is an allocation of its
// own, so that a sanitizer sees any step past its end.
#include <deque>
#include <iostream>

#include "common/call.h"
#include "cpu/dispatch.h"
#include "xla/ffi/api/c_api.h"

namespace jaxdense {
namespace {

template <class T>
T Read() {
  T value{};
  std::cin.read(reinterpret_cast<char*>(&value), sizeof(value));
  return value;
}

template <class T>
std::vector<T> ReadList() {
  std::vector<T> list(Read<int64_t>());
  std::cin.read(reinterpret_cast<char*>(list.data()), list.size() * sizeof(T));
  return list;
}

struct Attribute {
  std::vector<char> name = ReadList<char>();
  char kind = Read<char>();  // the first letter of str, int, float or tuple
  std::vector<char> value = ReadList<char>();
  XLA_FFI_ByteSpan name_span{name.data(), name.size()}, text{value.data(), value.size()};
  XLA_FFI_Scalar scalar{kind == 'f' ? XLA_FFI_DataType_F64 : XLA_FFI_DataType_S64, value.data()};
  XLA_FFI_Array integers{XLA_FFI_DataType_S64, value.size() / 8, value.data()};
};

struct Array {
  DType dtype = Read<DType>();
  int64_t alias = Read<int64_t>();  // for a result, the operand that it overwrites, or -1
  std::vector<int64_t> dims = ReadList<int64_t>();
  std::vector<char> bytes = ReadList<char>();
};

void Replay(const std::string& target, const Threads& threads) {
  std::deque<Attribute> attributes(Read<int64_t>());
  std::vector<XLA_FFI_AttrType> types;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
  for (Attribute& a : attributes) {
    const auto add = [&](XLA_FFI_AttrType type, void* value) {
      types.push_back(type), names.push_back(&a.name_span), values.push_back(value);
    };
    a.kind == 's'   ? add(XLA_FFI_AttrType_STRING, &a.text)
    : a.kind == 't' ? add(XLA_FFI_AttrType_ARRAY, &a.integers)
                    : add(XLA_FFI_AttrType_SCALAR, &a.scalar);
  }
  const XLA_FFI_Attrs all{sizeof(all),  nullptr,      static_cast<int64_t>(types.size()),
                          types.data(), names.data(), values.data()};

  std::deque<Array> operands(Read<int64_t>()), results(Read<int64_t>());
  const auto memory = [&](Array& array) -> auto& {
    return (array.alias < 0 ? array : operands[array.alias]).bytes;
  };
  std::vector<Call::Argument> arguments;
  for (auto* arrays : {&operands, &results}) {
    for (Array& a : *arrays) {
      arguments.push_back({memory(a).data(), a.dtype, a.dims.data(),
                           static_cast<int64_t>(a.dims.size()), arrays == &results});
    }
  }
  Call call(arguments, &all);
#define RUN_IF_NAMED(name, Args) \
  if (target == "jaxdense_" #name) RunOnCpu(Args::Parse(call), threads);
  JAXDENSE_CPU_TARGETS(RUN_IF_NAMED)
  call.CheckAllFetched();
  for (Array& result : results) std::cout.write(memory(result).data(), memory(result).size());
}

}  // namespace
}  // namespace jaxdense

int main(int, char** arguments) {
  jaxdense::SelectInstructionSet(arguments[1]);
  for (std::vector<char> target; !(target = jaxdense::ReadList<char>()).empty();) {
    jaxdense::Replay({target.begin(), target.end()}, {std::stoi(arguments[2])});
  }
}
