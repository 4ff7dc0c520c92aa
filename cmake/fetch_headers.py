"""Fetch the headers that the build needs from conda-forge: `python fetch_headers.py FOLDER`.

No wheel ships ONNX Runtime's, and this spares users a CUDA toolkit. Only the listed parts of each
package are downloaded, and their contents are pinned.
"""

import asyncio
import hashlib
import sys
import tempfile
from pathlib import Path, PurePosixPath

from rattler import Client, Gateway
from rattler.package_streaming import PackageArchive

CUDA = "targets/x86_64-linux/include"

# Package, the folder that holds its headers, the ones wanted, and the SHA-256 of those together.
PACKAGES = [
    (
        "onnxruntime-cpp ==1.26.0 he83aaa8_200_cuda129",
        "include/onnxruntime/core/session",
        "onnxruntime_*c_api.h",
        "bcaa75f0a3c1912e433496ac1467543a3602e3e50b15135b0cb886fab96ce25d",
    ),
    (
        "cuda-cudart-dev_linux-64 ==13.0.96 h376f20c_0",
        CUDA,
        "*.h*",
        "79ac5a47d68b7b97f886c07fa2f097474409c615ecdd0ca798faf0f6a609b2f1",
    ),
    (
        "cuda-crt-dev_linux-64 ==13.0.88 ha770c72_0",
        CUDA,
        "*.h*",
        "2662bd0fcc76a33ccfb41c0ef99d37f5d6c1701dc168e6c65f9884e2eac4e895",
    ),
    (
        "cuda-nvrtc-dev ==13.0.88 hecca717_0",
        CUDA,
        "*.h",
        "9e4415b5ff5a2c58ec2b1a02eefcc743187c94ce48b00743c68092efe8c0f86e",
    ),
    (
        "cuda-nvtx-dev ==13.0.85 ha770c72_0",
        CUDA,
        "*.h",
        "06b323ff21439a57602917451fb53d406976de25334fe323b28871c1fa3d5e8b",
    ),
    (
        "fmt ==12.1.0 hff5e90c_0",
        "include",
        "*.h",
        "df42f004bee774828357bf12321aa18428c5fd6ad6e610be6ea9025d7a47a553",
    ),
]


async def fetch(gateway: Gateway, target: Path, spec: str, root: str, pattern: str, digest: str) -> None:
    found = await gateway.query(["conda-forge"], ["linux-64", "noarch"], [spec], recursive=False)
    record = next(record for source in found for record in source)
    package = await PackageArchive.from_url(Client.default_client(), record.url)
    listed = (PurePosixPath(entry.relative_path) for entry in (await package.paths_json()).paths)
    names = sorted(str(path) for path in listed if path.is_relative_to(root) and path.match(pattern))
    files = await package.read_files(names)
    contents = [files[name] or b"" for name in names]
    actual = hashlib.sha256(b"".join(contents)).hexdigest()
    if actual != digest:
        sys.exit(f"the headers of {spec} have SHA-256 {actual}, not {digest}")
    for name, content in zip(names, contents, strict=True):
        path = target / PurePosixPath(name).relative_to(root)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


async def main(target: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        gateway = Gateway(cache_dir=Path(cache))
        wanted = PACKAGES[:1] if sys.platform == "darwin" else PACKAGES  # the rest are for CUDA
        await asyncio.gather(*(fetch(gateway, target, *package) for package in wanted))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
