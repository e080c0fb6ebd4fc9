"""Which physical GPU a CUDA device is."""

import ctypes
import os


def pci_bus_id(device_index: int) -> str:
    """Return an id such as 0000:3B:00.0, or "" if the process has not initialised CUDA yet.

    NVML numbers GPUs in another order than CUDA and ignores CUDA_VISIBLE_DEVICES, but both know this id. We ask the
    driver, because the runtime would initialise CUDA, and would leave a failure for torch's next call to raise.
    """
    device, name = ctypes.c_int(), ctypes.create_string_buffer(32)
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return ""
    if driver.cuDeviceGet(ctypes.byref(device), device_index) or driver.cuDeviceGetPCIBusId(name, len(name), device):
        return ""
    return name.value.decode()
