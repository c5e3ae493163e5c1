"""An RMS norm in Triton, and the same with a usual mistake. On a machine with an NVIDIA GPU, PyTorch and Triton:

    normserve check rms_normalization examples/check/rms_triton.py:rms --arrays torch:cuda --dtype bfloat16
    normserve check rms_normalization examples/check/rms_triton.py:rms_padded --arrays torch:cuda --dtype bfloat16

The first is `right`. The second is `wrong` at every width that is no power of 2, with the hint `padded_count`.
"""

import triton
import triton.language as tl

MAX_WIDTH = 16384


@triton.jit
def rms_row(input, gamma, output, width, count, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(input + offsets, mask=inside, other=0).to(tl.float32)
    scale = tl.load(gamma + columns, mask=inside, other=0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x, axis=0) / count + epsilon) * scale
    tl.store(output + offsets, y, mask=inside)


def launch(input, gamma, output, epsilon, count):
    rows, width = input.shape
    if width > MAX_WIDTH:
        raise NotImplementedError(f"a row must fit one block of {MAX_WIDTH}")  # check skips the case
    rms_row[(rows,)](input, gamma, output, width, float(count), epsilon, BLOCK=triton.next_power_of_2(width))


def rms(input, gamma, epsilon, output):
    """Since it names `output`, check gives it a poisoned tensor between guard bytes, and sees any stray store."""
    launch(input, gamma, output, epsilon, count=input.shape[1])


def rms_padded(input, gamma, epsilon, output):
    """Divides by the block's size, as a mean over the masked block would."""
    launch(input, gamma, output, epsilon, count=triton.next_power_of_2(input.shape[1]))
