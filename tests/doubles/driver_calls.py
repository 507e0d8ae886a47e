"""Uses of `tmabench.driver` for a child process that has the double: the tests' own never loads a `libcuda`."""

from tests.doubles import libcuda
from tmabench.driver import EncodedLaunch, Module, OnGpu, maps, use_gpu


def launch(made, launch, times=1):
    """The capacity, and each (kernel, launch) as the driver understood it. Nothing is run."""
    use_gpu(0)
    libcuda.current.capture = None
    with Module(made.kernel, made.binary.cubin) as module:
        nodes = libcuda.current.capture = []
        encoded = module.encode(launch)
        for _ in range(times):
            encoded(libcuda.STREAM)
    return module.capacity, [(node.kernel, node.launch) for node in nodes]


def move(made, launch, addresses):
    """The launch as the driver understood it, once its first arguments have moved to these addresses."""
    libcuda.current.capture = None
    with OnGpu(0), Module(made.kernel, made.binary.cubin) as module:
        nodes = libcuda.current.capture = []
        encoded = EncodedLaunch(module, launch)
        for index, address in enumerate(addresses):
            encoded.move(index, address)
        encoded(libcuda.STREAM)
    return nodes[0].launch


def encode_at(tensor_map, address):
    use_gpu(0)
    maps.encode_map(tensor_map, address)


def modules_loaded():
    return len(libcuda.current.functions)
