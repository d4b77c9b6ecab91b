"""A convolution that XLA compiles well on a CPU."""

from __future__ import annotations

import tensorflow as tf

from per_tfagents._compat import graphs


class PatchConv2D(tf.keras.layers.Conv2D):
    """A `Conv2D` for small kernels, with stride 1 and no padding.

    Under XLA on a CPU it multiplies the image's patches by the kernel. That gives the same values,
    and is faster than XLA's own convolution, above all inside a loop.
    """

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Maps `[B, height, width, channels]` images to their feature maps."""
        if not (graphs.in_xla() and "CPU" in self.kernel.device):
            return super().convolution_op(inputs, kernel)
        rows, columns, channels, filters = kernel.shape
        height, width = inputs.shape[1] - rows + 1, inputs.shape[2] - columns + 1
        shifted = [
            inputs[:, row : row + height, column : column + width]
            for row in range(rows)
            for column in range(columns)
        ]
        patches = tf.reshape(tf.concat(shifted, -1), [-1, rows * columns * channels])
        products = tf.matmul(patches, tf.reshape(kernel, [-1, filters]))
        return tf.reshape(products, [-1, height, width, filters])
