"""Python imports this into every process that a test starts.

Those live for seconds, and the collector would spend a third of them walking torch's and Ray's modules.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
