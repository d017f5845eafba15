"""Usage: install_conda.py LIST PREFIX

Installs the conda-forge packages in the file LIST, one a line, under PREFIX.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(specs: list[str], prefix: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    lines = Path(sys.argv[1]).read_text().splitlines()
    specs = [line for line in lines if line and not line.startswith("#")]
    asyncio.run(install(specs, Path(sys.argv[2])))
    # One of rattler's threads may still be calling into Python, and would abort a normal shutdown.
    os._exit(0)
