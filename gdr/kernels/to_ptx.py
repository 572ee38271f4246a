"""Prints the PTX of a CUDA source. Usage: to_ptx.py LIBNVRTC SOURCE."""

import ctypes
import sys
from pathlib import Path

OPTIONS = [b"--gpu-architecture=compute_70", b"--fmad=false", b"--ftz=false", b"--prec-div=true"]


def main(library: str, source: str) -> None:
    nvrtc = ctypes.CDLL(library)
    program = ctypes.c_void_p()

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, text)
        return text.value.decode()

    text = Path(source).read_bytes()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, b"reduce.cu", 0, None, None):
        sys.exit("NVRTC could not create a program")
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    status = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options)
    log = fetch("ProgramLog").strip()
    if status or log:
        sys.exit(f"NVRTC returned {status}:\n{log}")
    print("// Generated from reduce.cu by `cargo xtask generate gpu-kernels`. Do not edit.")
    for line in fetch("PTX").splitlines():
        if code := " ".join(line.split("//")[0].split()):
            print(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
