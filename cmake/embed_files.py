"""Write kernel sources as C arrays: `python embed_files.py OUTPUT.c FILE...`."""

import hashlib
import re
import sys
from pathlib import Path


def digest(name: str, texts: dict[str, bytes]) -> str:
    """Of a file and all that it includes."""
    included = re.findall(r'#include "(.*)"', texts[name].decode())
    parts = "".join(digest(each, texts) for each in included)
    return hashlib.sha256(texts[name] + parts.encode()).hexdigest()[:32]


def main(output: Path, files: list[Path]) -> None:
    texts = {file.name: file.read_bytes() + b"\0" for file in files}
    arrays = "".join(
        f"static const char text{i}[] = {{{','.join(map(str, text))}}};\n"
        for i, text in enumerate(texts.values())
    )
    tables = {
        "names": [f'"{name}"' for name in texts],
        "texts": [f"text{i}" for i in range(len(texts))],
        "digests": [f'"{digest(name, texts)}"' for name in texts],
    }
    output.write_text(
        arrays
        + "".join(f"const char *const kernel_file_{k}[] = {{{', '.join(v)}}};\n" for k, v in tables.items())
        + f"const int kernel_file_count = {len(files)};\n"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
