"""Build the simulator into this virtual environment, where `import cupy` then gives the simulated device."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

FLAGS = "-std=c++20 -O2 -mavx2 -mfma -frounding-math -fno-semantic-interposition -shared -fPIC"

if __name__ == "__main__":
    if sys.prefix == sys.base_prefix:
        sys.exit("The simulator hides any real GPU from CuPy, so install it in a virtual environment of its own.")
    source, site = Path(__file__).parent, Path(sysconfig.get_path("purelib"))
    target = site / "cupy_sim_files"
    target.mkdir(exist_ok=True)
    headers = f"-I{site / 'nvidia' / 'cu13' / 'include'}"
    subprocess.run(["g++", *FLAGS.split(), headers, source / "device.cpp", "-o", target / "device.so"], check=True)
    for name in "cupy_sim.py", "ptx_to_c.py", "kernel.h":
        shutil.copy(source / name, target)
    (site / "cupy_sim.pth").write_text(f"{target.name}\nimport cupy_sim\n")
