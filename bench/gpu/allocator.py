"""Caps a device's allocator and reads its peaks, on CUDA and on a simulated device."""

import importlib

import torch


class CudaAllocator:
    def __init__(self, index: int) -> None:
        self.index = index

    def set_cap(self, size: int) -> None:
        """The cap is on the segments that the allocator reserves. The context lies outside it."""
        total = torch.cuda.mem_get_info(self.index)[1]
        torch.cuda.set_per_process_memory_fraction(size / total, self.index)

    def peaks(self) -> tuple[int, int]:
        """The most bytes that tensors held, and that the allocator reserved."""
        return torch.cuda.max_memory_allocated(self.index), torch.cuda.max_memory_reserved(self.index)


class SimulatedAllocator:
    def __init__(self, index: int) -> None:
        self.index = index
        self.sim = importlib.import_module("torch_cleave.sim")  # The import registers a backend, which CUDA runs omit.

    def set_cap(self, size: int) -> None:
        self.sim.set_memory(self.index, size)

    def peaks(self) -> tuple[int, int]:
        """It reserves only what tensors hold."""
        return self.sim.peak_bytes(self.index), self.sim.peak_bytes(self.index)


def allocator_of(device: str) -> CudaAllocator | SimulatedAllocator:
    kind, index = device.split(":")
    return CudaAllocator(int(index)) if kind == "cuda" else SimulatedAllocator(int(index))
