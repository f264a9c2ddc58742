"""Skips for what a machine may lack. Each reason says what to install, since the end of a run lists it."""

import os
import shutil

import pytest


def require(present, what):
    """A developer may lack a tool. CI installs them all, so there a skip would hide lost coverage."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def tool(name, package=None):
    """The program's path."""
    require(path := shutil.which(name), f"Debian's package {package or name}")
    return path
