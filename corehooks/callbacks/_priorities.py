"""Where the built-ins run within a hook, so that different kinds may stand in any order.

Users' callbacks have priority 0 unless they say otherwise.
"""

import math

# Before users' callbacks.
BATCH_CAST = 300
CLIP = 300
MASTER_COPY = 200
EMA_UPDATE = 100
EMA_SWAP_IN = 1000
FIRST = 2000

# After them.
EMA_ARM = -100
LAST = -2000
# Also after the metrics of a validation, which are logged with the weights that earned them.
EMA_SWAP_OUT = -math.inf
