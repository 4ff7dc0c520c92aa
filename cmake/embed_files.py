"""Write kernel sources as C arrays: `python embed_files.py OUTPUT.c FILE...`."""

import hashlib
import sys
from pathlib import Path


def main(output: Path, files: list[Path]) -> None:
    texts = [file.read_bytes() + b"\0" for file in files]
    arrays = "".join(
        f"static const char text{i}[] = {{{','.join(map(str, text))}}};\n" for i, text in enumerate(texts)
    )
    names = ", ".join(f'"{file.name}"' for file in files)
    pointers = ", ".join(f"text{i}" for i in range(len(files)))
    digest = hashlib.sha256(b"".join(texts)).hexdigest()[:32]
    output.write_text(
        f"{arrays}const char *const kernel_file_names[] = {{{names}}};\n"
        f"const char *const kernel_file_texts[] = {{{pointers}}};\n"
        f'const char *const kernel_files_digest = "{digest}";\n'
        f"const int kernel_file_count = {len(files)};\n"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
