"""torch's exporters and compiler, and TensorRT's logger, keep state for the whole process."""

import threading

BUILDING = threading.RLock()
