"""Caps a device's allocator and reads its peaks, on CUDA and on a simulated device."""

import importlib

import torch


class Allocator:
    def __init__(self, device: str) -> None:
        kind, index = device.split(":")
        self.index = int(index)
        # The import registers a backend, which CUDA runs omit.
        self.sim = importlib.import_module("torch_cleave.sim") if kind == "sim" else None

    def set_cap(self, size: int) -> None:
        """The cap is on the segments that the allocator reserves. CUDA's context lies outside it."""
        if self.sim:
            self.sim.set_memory(self.index, size)
        else:
            torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info(self.index)[1], self.index)

    def peaks(self) -> tuple[int, int]:
        """The most bytes that tensors held, and that the allocator reserved."""
        return torch.accelerator.max_memory_allocated(self.index), torch.accelerator.max_memory_reserved(self.index)

    def start_over(self) -> tuple[int, int]:
        """Gives back unused segments, and resets the peaks. Returns them."""
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats(self.index)
        return self.peaks()
