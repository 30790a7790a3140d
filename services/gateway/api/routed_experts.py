"""A choice's routed experts in vLLM's form: a .npy file in base64."""

import base64
import io
from collections.abc import Sequence

import numpy as np

from fourstroke.v1.request_pb2 import RoutedExperts


def encode_routed_experts(stretches: Sequence[RoutedExperts], positions: range) -> str | None:
    """None if a worker that keeps no experts has computed some of these positions."""
    parts, end = [], positions.start
    for stretch in stretches:  # after a crash, one may repeat earlier ones
        if stretch.first_position <= end:
            shape = stretch.positions, stretch.layers, stretch.chosen
            ids = np.frombuffer(stretch.ids, f"<u{stretch.id_bytes}").reshape(shape)
            parts.append(ids[end - stretch.first_position :])
            end += len(parts[-1])
    if not parts or end < positions.stop:
        return None
    file = io.BytesIO()
    np.save(file, np.concatenate(parts)[: len(positions)])
    return base64.b64encode(file.getbuffer()).decode()
