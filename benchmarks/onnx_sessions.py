"""Runs an exported model in ONNX Runtime, on as many threads as torch uses."""

from typing import Any

import onnxruntime
import torch


def open_session(exported: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Spinning after a run would take the cores from the step that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = exported.model_proto.SerializeToString()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
