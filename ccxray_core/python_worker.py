"""The command line of a Python child process that runs one of this distribution's functions."""

import os
import sys

__all__ = ["build_worker_argv"]


def build_worker_argv(module_name: str, function_name: str, *arguments: str) -> list[str]:
    """Return the argv of a child process that calls `function_name(*arguments)` in `module_name`.

    The child gets this process's `sys.path`, as absolute paths. It is isolated from `PYTHON*` variables and
    from its working directory, and skips `site`, which shortens its start.

    Args:
        module_name: The absolute name of the module to import.
        function_name: The name of a function in that module.
        *arguments: The function's arguments.
    """
    program = (
        f"import sys; sys.path[:] = sys.argv[{1 + len(arguments)}:]; "
        f"from {module_name} import {function_name} as main; main(*sys.argv[1:{1 + len(arguments)}])"
    )
    return [sys.executable, "-I", "-S", "-c", program, *arguments, *map(os.path.abspath, sys.path)]
