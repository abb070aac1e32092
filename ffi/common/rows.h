// The opening that the row-wise ops' checks share.
#pragma once

#include "common/call.h"

namespace jaxdense {

// Sets the sizes and the arithmetic type of `args` from the operand `name`, and returns it.
template <class Args>
Buffer ParseRowsOf(Call& call, std::string_view name, Args& args) {
  const Shape shape = call.ShapeOf(name);
  const Buffer rows = call.Input(name, shape.rows * shape.columns, kFloating);
  args.groups = call.groups();
  args.rows = shape.rows;
  args.columns = shape.columns;
  args.real = RealFor(rows.dtype);
  return rows;
}

}  // namespace jaxdense
