"""vLLM's real worker, whose steps a test can slow down and see. It runs inside `vllm serve`."""

import json
import os
import time
from pathlib import Path

from torch_worker import TorchWorker


class PacedWorker(TorchWorker):
    def execute_model(self, step, *args, **kwargs):
        if step.total_num_scheduled_tokens:
            folder = Path(os.environ["PACE_FOLDER"])
            with (folder / "steps").open("a") as steps:
                print(json.dumps(step.num_scheduled_tokens), file=steps)
            time.sleep(float((folder / "step_s").read_text()))
        return super().execute_model(step, *args, **kwargs)
