"""The task that checks and warms up a Python worker before sparkcf has been shipped to it.

This module is pickled by value. It must import only the standard library, never lazily, and return built-in types.
"""

import gc
import re
import socket
import sys
from importlib import import_module, metadata, util

# The packages that kernels import, with their minimum versions.
REQUIRED_PACKAGES = {"numpy": "2.6", "scipy": "1.18", "pyarrow": "27", "xgboost": "3.4", "threadpoolctl": "3.8"}
PRELOADED_MODULES = ("scipy.linalg", "scipy.sparse", "pyarrow.compute", "pyarrow.parquet")


def probe_worker(_task_index: int) -> tuple[str, list[str], bool]:
    """Check the required packages in this process and, if all are usable, preload the modules that kernels need.

    Returns:
        The Python executable and its host, a description of each missing or outdated package, and whether sparkcf
        is importable.
    """
    problems = _find_package_problems()
    if not problems:
        _preload_modules()
    return f"{sys.executable} on {socket.gethostname()}", problems, util.find_spec("sparkcf") is not None


def _find_package_problems() -> list[str]:
    problems = []
    for package, min_version in REQUIRED_PACKAGES.items():
        try:
            version = _get_installed_version(package)
        except ImportError as error:
            problems.append(f"cannot import {package} ({error})")
            continue
        if _parse_version(version) < _parse_version(min_version):
            problems.append(f"has {package} {version}, but {min_version} or later is required")
    return problems


def _get_installed_version(package: str) -> str:
    """Return the version of `package`, or raise `ImportError`."""
    if package != "xgboost" or not util.find_spec(package):
        return import_module(package).__version__
    # XGBoost takes a second to import and most jobs never use it, so read its metadata. Without any, accept it.
    for distribution_name in ("xgboost", "xgboost-cpu"):
        for distribution in metadata.distributions(name=distribution_name):
            return distribution.version
    return REQUIRED_PACKAGES[package]


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _preload_modules() -> None:
    for module_name in PRELOADED_MODULES:
        import_module(module_name)
    import_module("pyarrow").array([0])  # Creating the first array makes pyarrow import pandas, if it is installed.
    gc.freeze()  # Spark collects garbage after every task, and traversing these modules would cost 30 ms each time.
