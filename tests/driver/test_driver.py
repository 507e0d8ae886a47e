"""The driver package, through the real cuda.bindings, against the double of libcuda."""

import contextlib
import dataclasses
import pickle

import pytest

from tests.doubles import driver_calls
from tmabench.devices.child import Child
from tmabench.driver import DriverError, list_gpus
from tmabench.hopper import Capacity, Element, Im2col, Kernel, Launch, MapFormat, RuleError, Scalar, TensorMap
from tmabench.toolchain import build

MAP = ".align 64 .b8 map[128]"
TILED = TensorMap(MapFormat(Element.BFLOAT16, (64, 8), 128, 256, nan_fill=True), 0x10000, (72, 33), (160,))


def empty_kernel(*parameters, **fields):
    declared = ", ".join(f".param {parameter}" for parameter in parameters)
    ptx = f".version 8.7\n.target sm_90a\n.address_size 64\n.visible .entry empty({declared})\n{{ ret; }}\n"
    return build(Kernel(ptx, "empty", **({"threads": 32, "shared_bytes": 0} | fields)))


@pytest.fixture
def call(double):
    with contextlib.closing(Child()) as child:
        yield lambda function, *arguments: child.call(function, *arguments, deadline_s=120)


def test_a_gpu_is_described_from_its_attributes(call):
    (gpu,) = call(list_gpus)
    assert (gpu.chip.name, gpu.chip.sms, gpu.cuda_version, gpu.is_hopper) == ("test double", 4, "13.4", True)
    assert gpu.uuid == "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f"
    assert gpu.chip.dram_bytes_per_s == pytest.approx(
        3.35e12, rel=0.002
    )  # An H100's clock and bus, and its data sheet.


def test_every_kind_of_map_reaches_the_driver_as_it_was_made(call):
    window = MapFormat(
        Element.FLOAT16, (32, 100), 64, 64, element_strides=(1, 2, 3, 1), im2col=Im2col((-1, -2), (0, -3))
    )
    maps = (
        TILED,
        TensorMap(MapFormat(Element.UINT8, (32,)), 0x10010, (2**32,), ()),
        TensorMap(MapFormat(Element.FLOAT32, (8, 2, 3, 4, 5), 32, 128), 0x20000, (8,) * 5, (32, 256, 2048, 2**39)),
        TensorMap(MapFormat(Element.UINT16, (16, 4, 4), 32, interleave_bytes=32), 0x20020, (16, 9, 9), (32, 288)),
        TensorMap(window, 0x30000, (32, 9, 10, 2), (64, 576, 5760)),
    )
    made = empty_kernel(*(MAP.replace("map", f"map{index}") for index in range(len(maps))))
    _, [(_, seen)] = call(driver_calls.launch, made, Launch((1, 1, 1), maps))
    assert seen.arguments == maps


def test_scalars_of_each_size_sit_beside_maps_and_a_launch_can_be_repeated(call):
    made = empty_kernel(".u8 a", MAP, ".s32 b", ".u64 c", ".f32 d")
    arguments = (Scalar("u8", 200), TILED, Scalar("s32", -2), Scalar("u64", 2**40 + 1), Scalar("f32", 0.5))
    _, seen = call(driver_calls.launch, made, Launch((7, 3, 2), arguments), 2)
    as_bits = (arguments[0], TILED, Scalar("u32", 0xFFFFFFFE), *arguments[3:])
    assert [launch for _, launch in seen] == [Launch((7, 3, 2), as_bits)] * 2
    assert call(driver_calls.modules_loaded) == 0


def test_the_block_its_shared_memory_the_cluster_and_an_early_start_reach_the_driver(call):
    for fields, capacity in [
        ({"threads": 384, "shared_bytes": 200_000}, Capacity(4, 4)),
        ({"threads": 64, "shared_bytes": 100_000, "early_start": True}, Capacity(4, 8)),
        ({"cluster": (1, 2, 1), "shared_bytes": 200_000, "early_start": True}, Capacity(4, 2)),
    ]:
        made = empty_kernel(**fields)
        found, [(kernel, _)] = call(driver_calls.launch, made, Launch((3, 2, 1), ()))
        assert (found, kernel) == (capacity, made.kernel)


def test_a_moved_launch_differs_only_in_its_addresses(call):
    made, pointer = empty_kernel(MAP, ".u64 pointer"), Scalar("u64", 0x100)
    seen = call(driver_calls.move, made, Launch((1, 1, 1), (TILED, pointer)), [2**40, 2**41])
    assert seen.arguments == (dataclasses.replace(TILED, address=2**40), Scalar("u64", 2**41))
    with pytest.raises(DriverError, match="cuTensorMapReplaceAddress failed with CUDA_ERROR_INVALID_VALUE"):
        call(driver_calls.move, made, Launch((1, 1, 1), (TILED, pointer)), [2**40 + 8])


def test_bad_launches_are_refused_and_leave_no_module_loaded(call):
    with pytest.raises(RuleError, match="multiple of the cluster's"):
        call(driver_calls.launch, empty_kernel(cluster=(2, 1, 1)), Launch((3, 1, 1), ()))
    made = empty_kernel()
    misnamed = dataclasses.replace(made, kernel=dataclasses.replace(made.kernel, entry="other"))
    with pytest.raises(DriverError, match=r"cuModuleGetFunction failed with CUDA_ERROR_NOT_FOUND \(500\)"):
        call(driver_calls.launch, misnamed, Launch((1, 1, 1), ()))
    assert call(driver_calls.modules_loaded) == 0


def test_the_double_refuses_a_map_that_is_off_its_boundary(call):
    with pytest.raises(DriverError, match="cuTensorMapEncodeTiled failed with CUDA_ERROR_INVALID_VALUE"):
        call(driver_calls.encode_at, TILED, 64)


@pytest.mark.parametrize(("code", "sticky"), [(1, False), (701, False), (912, False), (700, True), (715, True)])
def test_an_error_keeps_its_code_between_processes_and_knows_whether_it_is_sticky(code, sticky):
    error = pickle.loads(pickle.dumps(DriverError("cuLaunchKernelEx", code)))
    assert (error.code, error.sticky) == (code, sticky)
