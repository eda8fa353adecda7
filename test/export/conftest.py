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
