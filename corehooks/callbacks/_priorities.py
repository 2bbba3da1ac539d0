"""Where the built-ins run within a hook, so that the order of the user's list changes no result.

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
