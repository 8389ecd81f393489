import torch
from vllm.platforms.cpu import CpuPlatform


class ObedientCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has no C++ for a CPU, and all that is still called of it binds memory to a NUMA node."""
        torch.ops._C.init_cpu_memory_env = lambda _: None

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *_, **__):
        return selected_backend.get_path()
