#pragma once

#include <c10/core/Device.h>
#include <cleave/config.h>
#include <cleave/plan.h>

#include <optional>
#include <string>

#include "support/ids.h"

/// The devices of the machine that Cleave runs on.
namespace cleave {

/// Loads the simulated devices, from beside Cleave's own library or command, unless they are loaded.
void load_simulated_devices();

/// The device that a text names, whether or not this machine has it. Naming `sim` loads the simulated devices.
c10::Device to_torch_device(const std::string& text);

/// The LibTorch device for each of the plan's devices, in order.
std::vector<c10::Device> torch_devices_of(const Plan& plan);

bool is_present(c10::Device device);

/// Whether a device is a CUDA device, or a simulated one in CUDA mode. Its work then runs on streams, behind the host.
bool behaves_as_cuda(c10::Device device);

/// The memory that a device has free, or nothing if it has no limit. Throws if the device is absent.
std::optional<Bytes> reported_memory(c10::Device device);

/// This machine's CUDA, XPU, MPS and extension devices. A simulated device counts only once its memory is capped.
std::vector<c10::Device> present_accelerators();

/// The host memory that this process could still get, by the kernel's estimate and its control group's limit.
std::optional<Bytes> free_host_memory();

/// The most that tensors have held on a device, or nothing if its allocator does not count.
std::optional<Bytes> peak_on(c10::Device device);

/// What tensors hold on a device now, or nothing if its allocator does not count. For the host, what this process
/// holds.
std::optional<Bytes> used_on(c10::Device device);

/// Whether the cause of an error is that a device's allocator, or the host's, has no more memory.
bool says_out_of_memory(std::string_view cause);

/// Limits a simulated device's memory, or lifts the limit.
void set_simulated_memory(c10::Device device, std::optional<Bytes> bytes);

/// The part of an accelerator's free memory to leave for its libraries' workspaces and for fragmentation.
Bytes usual_reserve(c10::Device device, Bytes free);

/// The config with its devices spelled out: `auto` as those of this machine, `max_memory` as their limits, and the
/// numbers in `device_map` as their names.
Config with_devices_listed(Config config);

/// The config, with what each device of this process reports as its memory where none is given.
Config with_memory_reported(Config config);

}  // namespace cleave
