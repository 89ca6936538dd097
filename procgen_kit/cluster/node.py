"""`ray start`, the kit's quiet way: python -m procgen_kit.cluster.node --head --port 6379 --block"""

import os
import sys

from ray.scripts.scripts import start

from procgen_kit.cluster.session import without_outside_calls

if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with without_outside_calls():
        start.main(sys.argv[1:], prog_name="python -m procgen_kit.cluster.node")
