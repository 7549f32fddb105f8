"""Python imports this as it starts. Processes that never import torch pay nothing for it."""

import importlib
import importlib.machinery
import importlib.metadata
import sys

from tests.support.pretended_cuda import driver, machine

# A module, and the one of ours whose `install` changes it.
_CHANGES = {
    "torch": "runtime",
    "triton": "kernels",
    "worker_runtime.models.gpu.ops": "sizes",
    "worker_runtime.pair": "pair",
}


class AfterImport:
    def find_spec(self, name, path, target=None):
        spec = name in _CHANGES and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            importlib.import_module(f"tests.support.pretended_cuda.{_CHANGES[name]}").install()

        spec.loader.exec_module = execute_and_change
        return spec


sys.meta_path.insert(0, AfterImport())
driver.install()
if machine().torch_cuda:
    _version = importlib.metadata.version
    importlib.metadata.version = lambda name: _version(name).removesuffix("+cpu")
sys.modules.update(dict.fromkeys(machine().missing))
