"""Byte-compiles this Python's packages as a layer's are. pip would compile all of them anew, on one core."""

import sys
import sysconfig
from pathlib import Path

from distrepro.environments.bytecode import compile_packages
from distrepro.environments.cache import Cache

compile_packages(Cache(), sys.executable, Path(sysconfig.get_path("purelib")))
