"""selftest's probes, held against plain indexing: on a GPU they compare the emulator with the hardware."""

import dataclasses

import pytest
import torch

from tmabench import emulator
from tmabench.hopper import MapPlan
from tmabench.jobs.selftest.probes import PROBES

NAMED = {probe.name: probe for probe in PROBES}


def run(probe, kernel=None):
    kernel = kernel or probe.kernel()
    tensors = {name: buffer.on("cpu") for name, buffer in probe.buffers.items()}
    emulator.run(kernel, kernel.plan.bind(tensors, emulator.capacity(kernel)))
    return tensors


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).flatten()


@pytest.mark.parametrize("name", NAMED)
def test_a_probe_passes_the_hazard_checks_and_leaves_a_mark_to_compare(name):
    probe, after = NAMED[name], run(NAMED[name])
    changed = [key for key, each in probe.buffers.items() if as_bytes(after[key]).numpy().tobytes() != each.content]
    expected = "a" if "store" in name else "shared" if name.startswith(("TMA", "stmatrix")) else "registers"
    assert changed == [expected]


def test_an_interleaved_box_is_a_run_of_pixels_from_one_slice_of_the_channels():
    after = run(NAMED["TMA load, interleave 16, rank 3"])
    pixels = after["a"].view(torch.int16).view(4, 3, 40, 8)  # N, C/8, W, 8
    box = torch.nn.functional.pad(pixels[2:4, 1, 27:], (0, 0, 0, 3))
    assert torch.equal(after["shared"][:512], as_bytes(box))


def test_an_interleaved_store_is_clipped_to_whole_slices():
    probe = NAMED["TMA store, interleave 16, rank 3"]
    after, expected = run(probe), as_bytes(probe.buffers["a"].on("cpu")).view(4, 3, 40, 16)
    expected[2:4, 1, 27:] = after["shared"][:512].view(2, 16, 16)[:, :13]
    assert torch.equal(as_bytes(after["a"]), expected.flatten())


@pytest.mark.parametrize("fields", [{"box": (16, 2, 1)}, {"swizzle_bytes": 128}, {"element_strides": (2, 1, 1)}])
def test_an_interleaved_map_that_nothing_settles_is_unsupported_rather_than_guessed(fields):
    probe = NAMED["TMA store, interleave 16, rank 3"]
    kernel = probe.kernel()
    map, *others = kernel.plan.arguments
    map = MapPlan.over("a", (2, 1, 0), dataclasses.replace(map.format, **fields))
    with pytest.raises(emulator.Unsupported, match="interleaved"):
        run(probe, dataclasses.replace(kernel, plan=dataclasses.replace(kernel.plan, arguments=(map, *others))))


def test_element_strides_pick_every_nth_row():
    after = run(NAMED["TMA load, element strides"])
    box = torch.zeros(2, 3, 32, dtype=torch.int16)
    box[:, :2, :16] = after["a"].view(torch.int16)[1:5:2, 2::3, 64:]
    assert torch.equal(after["shared"][:384], as_bytes(box))
