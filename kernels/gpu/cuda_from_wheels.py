"""Lays out NVRTC and CUDA's headers from NVIDIA's Python wheels: eval "$(python cuda_from_wheels.py FOLDER)"

That is all of the CUDA toolkit that qat needs at run time. The wheels are those of requirements-cuda.txt, or their
equals for CUDA 13. FOLDER gets links to their files, and the output sets CUDA_PATH and LD_LIBRARY_PATH.
"""

import importlib.util
import os
import shlex
import sys
from pathlib import Path


def link_files(source: Path, pattern: str, target: Path) -> None:
    """Links each file under `source` that matches the pattern, at the same place under `target`."""
    for file in filter(Path.is_file, source.glob(pattern)):
        link = target / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(file)


def lay_out(folder: Path) -> dict[str, str]:
    """Fills the folder with links, and returns the environment variables that point at it."""
    spec = importlib.util.find_spec("nvidia")
    roots = [Path(root) for root in (spec.submodule_search_locations or [])] if spec else []
    # CUDA 12 has a folder for each wheel, and later versions one for all. Versions must not mix.
    for pattern in ("cuda_*", "cu[0-9]*"):
        wheels = [wheel for root in roots for wheel in root.glob(pattern)]
        needed = ("lib/libnvrtc.so.*", "include/cuda_runtime.h", "include/crt/mma.h")
        if all(any(any(wheel.glob(file)) for wheel in wheels) for file in needed):
            break
    else:
        sys.exit("NVRTC or its headers are missing; run pip install -r kernels/gpu/requirements-cuda.txt")
    folder = folder.resolve()
    for wheel in wheels:
        link_files(wheel / "include", "**/*", folder / "include")
        link_files(wheel / "lib", "libnvrtc*", folder / "lib")
    (folder / "lib/libnvrtc.so").unlink(missing_ok=True)
    (folder / "lib/libnvrtc.so").symlink_to(max((folder / "lib").glob("libnvrtc.so.*")))
    libraries = filter(None, [str(folder / "lib"), os.environ.get("LD_LIBRARY_PATH")])
    return {"CUDA_PATH": str(folder), "LD_LIBRARY_PATH": os.pathsep.join(libraries)}


if __name__ == "__main__":
    for name, value in lay_out(Path(sys.argv[1])).items():
        print(f"export {name}={shlex.quote(value)}")
