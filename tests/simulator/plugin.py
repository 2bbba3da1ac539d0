"""The pytest plugin of `make test-simulated`, which names the tests that it cannot run."""

from fnmatch import fnmatchcase

import pytest

# Only a real card can run these. They are reported as skipped, each with its reason.
CANNOT_RUN = {
    "test_work_goes_to_the_current_stream": "its streams do not run at the same time",
    "test_a_bad_pair[[]cuda-to_dense-*": "it has no sparse tensors",
    "test_closures_and_sparse_gradients*": "it has no sparse tensors",
    "test_a_closure_adds_to_gradients_that_were_looked_at_midway*True]": "it has no sparse tensors",
    "test_ddp_and_fsdp2_train_as_one_process_does*": "it has no NCCL",
    "test_over_two_billion_elements": "13 GB, a thread at a time, would take too long",
}


def pytest_collection_modifyitems(items):
    for item in items:
        for pattern, reason in CANNOT_RUN.items():
            if fnmatchcase(item.name, pattern):
                item.add_marker(pytest.mark.skip(f"{item.name} needs a real card: {reason}"))
