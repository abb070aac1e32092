// Turns a kernel into an XLA FFI handler. Only the modules' own files include this.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <stdexcept>
#include <utility>
#include <vector>

#include "common/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxdense {

namespace ffi = xla::ffi;

inline DType FromXla(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_PRED:
      return DType::kBool;
    case XLA_FFI_DataType_S32:
      return DType::kS32;
    case XLA_FFI_DataType_U32:
      return DType::kU32;
    case XLA_FFI_DataType_F16:
      return DType::kF16;
    case XLA_FFI_DataType_BF16:
      return DType::kBF16;
    case XLA_FFI_DataType_F32:
      return DType::kF32;
    case XLA_FFI_DataType_F64:
      return DType::kF64;
    default:
      return DType::kUnsupported;
  }
}

inline Call ReadCall(const XLA_FFI_CallFrame& frame) {
  std::vector<Call::Argument> arguments;
  arguments.reserve(frame.args.size + frame.rets.size);
  const auto append = [&](void** buffers, int64_t count, bool is_result) {
    for (int64_t i = 0; i < count; ++i) {
      const auto& buffer = *static_cast<XLA_FFI_Buffer*>(buffers[i]);
      arguments.push_back(
          {buffer.data, FromXla(buffer.dtype), buffer.dims, buffer.rank, is_result});
    }
  };
  append(frame.args.args, frame.args.size, false);
  append(frame.rets.rets, frame.rets.size, true);
  return Call(std::move(arguments), &frame.attrs);
}

// `Platform` gives the context that its kernels need, its traits, and Run(call, args, context).
template <class Platform, class Args>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* call_frame) {
  using Context = typename Platform::Context;
  // The binding decodes buffers one by one, at a cost. So the body reads the frame itself.
  static thread_local const XLA_FFI_CallFrame* frame;
  frame = call_frame;
  static const auto* handler =
      ffi::Ffi::Bind()
          .template Ctx<Context>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To(
              [](typename ffi::CtxDecoding<Context>::Type context, ffi::RemainingArgs,
                 ffi::RemainingRets, ffi::Dictionary) {
                try {
                  Call call = ReadCall(*frame);
                  const Args args = Args::Parse(call);
                  call.CheckAllFetched();
                  Platform::Run(call, args, context);
                  return ffi::Error::Success();
                } catch (const std::invalid_argument& error) {
                  return ffi::Error::InvalidArgument(std::string("jaxdense: ") + error.what());
                } catch (const std::exception& error) {
                  return ffi::Error::Internal(std::string("jaxdense: ") + error.what());
                }
              },
              Platform::kTraits)
          .release();
  return handler->Call(call_frame);
}

template <class Platform, class Args>
nanobind::capsule HandlerCapsule() {
  return nanobind::capsule(reinterpret_cast<void*>(&Handler<Platform, Args>));
}

inline void Publish(nanobind::module_& module, const nanobind::dict& handlers) {
  module.attr("handlers") = handlers;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}

}  // namespace jaxdense
