#include "ops/pool/op.h"

#include "common/call.h"

namespace jaxdense {
namespace {

Pooling ParsePooling(Call& call, std::string_view lead) {
  Pooling p{call.groups(), call.ShapeOf(lead).columns, RealFor(call.TypeOf(lead)),
            Windows::Parse(call)};
  p.shares = call.OptionalInput("shares", p.windows.points() / p.windows.images, p.real);
  return p;
}

}  // namespace

PoolArgs PoolArgs::Parse(Call& call) {
  PoolArgs args{ParsePooling(call, "x")};
  Pooling& p = args.pooling;
  args.x = call.Input("x", p.windows.source_points() * p.channels, kFloating);
  args.y = call.Output("y", p.windows.points() * p.channels, args.x.dtype);
  if (!p.shares) p.chosen = call.OptionalOutput("chosen", args.y.size, p.real);
  return args;
}

PoolBackwardArgs PoolBackwardArgs::Parse(Call& call) {
  PoolBackwardArgs args{ParsePooling(call, "dy")};
  Pooling& p = args.pooling;
  args.dy = call.Input("dy", p.windows.points() * p.channels, kFloating);
  args.dx = call.Output("dx", p.windows.source_points() * p.channels, args.dy.dtype);
  if (!p.shares) p.chosen = call.Input("chosen", args.dy.size, p.real);
  return args;
}

}  // namespace jaxdense
