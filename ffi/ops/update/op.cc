#include "ops/update/op.h"

#include "common/call.h"

namespace jaxdense {
namespace {

ParameterList ParseGradients(Call& call) {
  ParameterList list{};
  list.groups = call.groups();
  list.count = call.CountOf("gradient", kMaxParameters);
  list.real = RealFor(call.TypeOf("gradient0"));
  list.decayed = call.Integer("decayed", 0, UINT32_MAX);
  for (int i = 0; i < list.count; ++i) {
    const std::string name = Numbered("gradient", i);
    list.members[i].gradient = call.Input(name, call.SizeOf(name), list.real);
  }
  return list;
}

}  // namespace

UpdateArgs UpdateArgs::Parse(Call& call) {
  UpdateArgs args{ParseGradients(call)};
  ParameterList& list = args.list;
  list.optimizer = OptimizerOptions::Parse(call);
  const int moments = list.optimizer.rows();
  const int packed = call.Integer("packed", 0, moments ? list.count : 0);
  int64_t packed_size = 0;
  for (int i = 0; i < packed; ++i) packed_size += list.members[i].gradient.size;
  Buffer pack = packed ? call.InPlace("moments", moments * packed_size, list.real) : Buffer{};
  for (int i = 0; i < list.count; ++i) {
    Parameter& member = list.members[i];
    member.w = call.InPlace(Numbered("w", i), member.gradient.size, list.real);
    if (i < packed) {
      member.moments = pack;
      pack.data = (pack[0] + member.w.size).data;
    } else if (moments) {
      member.moments = call.InPlace(Numbered("moments", i), moments * member.w.size, list.real);
    }
  }
  return args;
}

GradientNormArgs GradientNormArgs::Parse(Call& call) {
  GradientNormArgs args{};
  ParameterList& list = args.list = ParseGradients(call);
  list.optimizer = OptimizerOptions::ParseGradientTerms(call);
  for (int i = 0; i < list.count; ++i) {
    list.members[i].w = call.Input(Numbered("w", i), list.members[i].gradient.size, list.real);
  }
  args.squares = call.Output("squares", 1, list.real);
  args.scratch = call.Scratch(list.count, list.real, &args.parts);
  return args;
}

}  // namespace jaxdense
