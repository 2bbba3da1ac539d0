"""Where the built-ins run within a hook, so that different kinds may stand in any order.

Users' callbacks have priority 0 unless they say otherwise.
"""

# Before users' callbacks.
BATCH_CAST = 300
CLIP = 300
MASTER_COPY = 200
EMA_UPDATE = 100
EMA_SWAP_IN = 1000
FIRST = 2000

# After them.
EMA_ARM = -100
EMA_SWAP_OUT = -1000
LAST = -2000
