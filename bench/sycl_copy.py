"""Times sycl::queue::memcpy on the bytes of `lanewise bench`'s copy. It needs PyPI's dpctl."""

import argparse
import statistics
import timeit

import dpctl
import dpctl.memory

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--index", type=int, default=0, help="the N of sycl:N")
parser.add_argument("--size", type=int, default=2**28, help="float32 elements")
arguments = parser.parse_args()

queue = dpctl.SyclQueue(dpctl.get_devices()[arguments.index], property="in_order")
size = 4 * arguments.size
source, target = (dpctl.memory.MemoryUSMDevice(size, queue=queue) for _ in range(2))
source.memset(1)
times = timeit.repeat(lambda: queue.memcpy(target, source, size), number=1, repeat=23)
seconds = statistics.median(times[2:])
print(f"queue::memcpy {seconds * 1e3:.3f} ms {2 * size / seconds / 1e9:.1f} GB/s")
