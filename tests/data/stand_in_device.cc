// Registers a "metal" device with TVM on a machine that has none. Its memory is the host's.
#include <tvm/ffi/reflection/registry.h>
#include <tvm/runtime/device_api.h>

#include <cstdlib>
#include <cstring>

using namespace tvm;
using namespace tvm::runtime;


struct StandIn final : DeviceAPI {
  void SetDevice(Device) final {}
  void GetAttr(Device, DeviceAttrKind kind, ffi::Any *answer) final { *answer = kind == kWarpSize ? 32 : 1; }
  void *AllocDataSpace(Device, size_t size, size_t, DLDataType) final { return aligned_alloc(256, (size / 256 + 1) * 256); }
  void FreeDataSpace(Device, void *buffer) final { free(buffer); }
  void StreamSync(Device, TVMStreamHandle) final {}
  void CopyDataFromTo(const void *from, size_t from_offset, void *to, size_t to_offset, size_t size, Device, Device,
                      DLDataType, TVMStreamHandle) final {
    memcpy((char *)to + to_offset, (const char *)from + from_offset, size);
  }
};

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("device_api.metal", []() -> void * {
    static DeviceAPI *device = new StandIn;
    return device;
  });
}
