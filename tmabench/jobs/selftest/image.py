"""A probe's shared memory. Ordinary loads and stores fill it and dump it, so only the form under test is in doubt."""

from collections.abc import Iterator
from contextlib import contextmanager

from tmabench.ptx import Builder, Int, SharedPointer

IMAGE = "shared"  # The probe's buffer that holds it, before the launch and after.


@contextmanager
def shared_image(k: Builder, size_bytes: int, threads: int) -> Iterator[SharedPointer]:
    """`size_bytes` is a whole number of passes, in which each thread moves 8 bytes."""
    image, shared = k.pointer(IMAGE), k.shared("image", size_bytes, 1024)
    thread = k.thread_index()

    k.comment("Fill shared memory.")
    for first in k.range("filled", 0, size_bytes // 8, threads):
        pair = first + thread
        k.store_shared(shared.at(pair, 8), [k.load_global(Int, image.at(2 * pair + half, 4)) for half in range(2)])
    k.fence_proxy()
    k.sync_block()

    k.comment("The form under test.")
    yield shared

    k.comment("Dump shared memory.")
    k.sync_block()
    for first in k.range("dumped", 0, size_bytes // 8, threads):
        pair, words = first + thread, [Int(k, "word"), Int(k, "word")]
        k.load_shared(words, shared.at(pair, 8))
        for half, word in enumerate(words):
            k.store_global(image.at(2 * pair + half, 4), word)
