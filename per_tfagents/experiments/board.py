"""Writes a line of metrics to TensorBoard."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def write(record: dict[str, Any]) -> None:
    step = record["env_steps"]
    groups = {"Run": record, "Replay": record["replay"]}
    for group, values in groups.items():
        for name, value in values.items():
            if isinstance(value, int | float):
                tf.summary.scalar(f"{group}/{name}", value, step)
    if histogram := record["replay"]["priority_histogram"]:
        edges = histogram["edges"]
        for name in ("stored", "drawn"):
            proto = tf.compat.v1.HistogramProto(
                min=edges[0], max=edges[-1], num=1, bucket_limit=edges[1:], bucket=histogram[name]
            )
            value = tf.compat.v1.Summary.Value(tag=f"Replay/priorities_{name}", histo=proto)
            summary = tf.compat.v1.Summary(value=[value])
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
    tf.summary.flush()
