"""What lets vLLM's wheel for CUDA run on a CPU, with the attention back end that was asked for."""


def platform():
    return "cpu_platform.ObedientCpu"


class Worker:
    def attention_classes(self):
        modules = self.model_runner.get_model().modules()
        return sorted({type(module.impl).__name__ for module in modules if hasattr(module, "impl")})
