import gc

import pytest
import torch
import torch_cleave.sim


@pytest.fixture(autouse=True)
def clean_devices():
    gc.collect()
    torch_cleave.sim.reset_peaks()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch_cleave.sim.set_mode("plain")
    torch_cleave.sim.set_link(None)
    for index in range(3):
        torch_cleave.sim.set_memory(index, None)
