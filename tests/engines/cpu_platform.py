"""Lets vLLM's CUDA wheel run on a CPU without its compiled files, for tests.

This is a platform plugin. It replaces private parts of the pinned version, and samples greedily.
"""


def plugin():
    return "cpu_platform_classes.Platform"
