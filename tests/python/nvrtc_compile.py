"""nvrtc_compile.py FOLDER ARCHITECTURE < SOURCE: compiles as the CUDA back end does.

It is a process of its own, because a compiler may crash.
"""

import ctypes
import sys
from pathlib import Path

folder, architecture = Path(sys.argv[1]), sys.argv[2]
ctypes.CDLL(str(min(folder.glob("libnvrtc-builtins.so.*"))))
nvrtc = ctypes.CDLL(str(min(folder.glob("libnvrtc.so.*"))))

program, size = ctypes.c_void_p(), ctypes.c_size_t()
nvrtc.nvrtcCreateProgram(ctypes.byref(program), sys.stdin.buffer.read(), b"all.cu", 0, None, None)
options = [f"-arch={architecture}".encode(), b"--fmad=false", b"--std=c++17", b"--disable-warnings"]
failed = nvrtc.nvrtcCompileProgram(program, 4, (ctypes.c_char_p * 4)(*options))

output = "nvrtcGetProgramLog" if failed else "nvrtcGetCUBIN"
nvrtc[output + "Size"](program, ctypes.byref(size))
content = ctypes.create_string_buffer(size.value)
nvrtc[output](program, content)
(sys.stderr if failed else sys.stdout).buffer.write(content.raw)
sys.exit(failed)
